"""A guard answers with masks and oriented boxes, and draws its answers on the images."""

import csv
import json

import numpy as np
import pytest
import torch
from detection.scenes import bars, blob_scene, bright_bar, bright_mask, results_of, squares, written
from hotcoco import mask as rle
from PIL import Image

import surefoot
from surefoot import Guard, InputError
from surefoot.engine.progress import Progress
from surefoot.predicting import predict

QUICK = {"classes": ["bar"], "methods": "vanilla", "shifts": "none", "progress": False}
BLUE = [0, 114, 255]


def test_masks_come_back_at_the_images_own_size_and_are_drawn(tmp_path):
    surefoot.audit(bright_mask, bars(tmp_path / "set"), size=(60, 80), out=tmp_path / "run", **QUICK)
    guard, file = Guard.load(tmp_path / "run", bright_mask), tmp_path / "set/images/3.png"
    written(tmp_path / "set/images/damaged.png", "no image")
    Image.new("RGB", (120, 90)).save(tmp_path / "set/images/empty.png")
    (code,) = guard(file).masks[0]
    mask, true = rle.decode(code) > 0, np.array(Image.open(file))[..., 0] > 127
    assert (mask & true).sum() / (mask | true).sum() > 0.9

    predict(guard, [str(file.parent)], Progress(), csv=tmp_path / "rows.csv", maps=tmp_path / "maps")
    rows = {row["file"]: row for row in csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())}
    assert json.loads(rows[str(file)]["shape"]) == code
    assert len(list((tmp_path / "maps/overlay").iterdir())) == 11
    drawn = np.array(Image.open(tmp_path / "maps/overlay/3.jpg").resize((120, 90)), dtype=int)
    assert (drawn[..., 2] - drawn[..., 0] > 40)[true].mean() > 0.95
    assert (drawn.max(2) < 30)[~true].mean() > 0.9


def test_oriented_boxes_come_back_in_the_images_own_pixels(tmp_path):
    guard = surefoot.audit(bright_bar, bars(tmp_path), size=(45, 60), **QUICK).guard
    answers = guard(tmp_path / "images/3.png")
    true = np.loadtxt(tmp_path / "labels/3.txt")[1:].reshape(4, 2) * [120, 90]
    assert np.linalg.norm(answers.corners[0][0, :, None].numpy() - true, axis=2).min(0).max() < 1.5
    assert next(answers.rows())["shape"] == {"corners": answers.corners[0][0].tolist()}
    assert (np.array(answers.overlay(0)) == BLUE).all(2).any()


def test_a_guard_of_saved_masks_keeps_each_mask_with_its_box(tmp_path):
    truth, results = blob_scene(0)
    files = written(tmp_path / "found.json", results), written(tmp_path / "truth.json", truth)
    guard = surefoot.score(*files, methods="vanilla").guard
    answers = guard(files[0])
    codes = [code for own in answers.masks for code in own]
    assert len(codes) == sum(each["score"] >= 0.3 for each in results)
    assert rle.toBbox(codes).reshape(-1, 2, 2).cumsum(1).reshape(-1, 4).tolist() == torch.cat(answers.boxes).tolist()

    in_memory = {"boxes": [[0, 0, 2, 2]], "scores": [0.9], "labels": [1], "masks": torch.eye(4)[None]}
    assert rle.decode(guard([in_memory]).masks[0][0]).tolist() == np.eye(4).tolist()
    with pytest.raises(InputError, match="holds upright boxes, and the guard was calibrated on instance masks"):
        guard([in_memory | {"masks": None}])


def test_saved_boxes_are_drawn_on_the_images_that_are_named_and_nothing_is_overwritten(tmp_path):
    truth = squares(tmp_path / "set", 2)
    boxes = written(tmp_path / "found.json", results_of([(0, 1, [10, 8, 16, 16], 0.9), (1, 3, [12, 9, 16, 16], 0.9)]))
    guard, maps = surefoot.score(boxes, truth, methods="vanilla").guard, tmp_path / "maps"
    (tmp_path / "set/1.png").rename(tmp_path / "set/0001.png")

    def run(**options):
        predict(guard, [str(boxes)], Progress(), maps=maps, **options)

    with pytest.raises(InputError, match="--draw-on FOLDER"):
        run()
    (tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="lacks the images"):
        run(images=tmp_path / "other")
    run(images=truth.parent), run(images=truth.parent)
    drawn = np.array(Image.open(maps / "overlay/0.jpg"), dtype=int)
    assert abs(drawn[160, 99] - BLUE).max() < 30 and drawn[160, 180, 0] > 240
    (maps / "overlay/0001.jpg").write_text("edited")
    with pytest.raises(InputError, match="--overwrite"):
        run(images=truth.parent)
