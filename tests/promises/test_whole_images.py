"""Promises about whole images: a segmenter's by its Dice, and a detector's by its misses and false boxes."""

import csv
import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import surefoot
from surefoot import Guard
from surefoot.cli import main
from surefoot.core.errors import InputError


@pytest.fixture
def worlds(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("worlds")


def promise_of(folder):
    (promise,) = surefoot.Results.load(folder).findings.guard.promises
    return promise


def test_a_promise_on_dice_holds_on_fresh_masks(worlds, tmp_path):
    world = worlds.Masks(300, min_dice=0.6, fresh=400)
    guard = world.run(0, False, tmp_path / "run", max_error=0.2, methods="vanilla")
    fresh, promise = world.apply(guard)[0].figures, promise_of(tmp_path / "run")
    assert promise.kept and "at most 20% of accepted images have a Dice under 0.6" in guard.promise
    assert fresh["image_error"] <= 0.2 < fresh["images_wrong"] and fresh["images_answered"] > 0.3
    (stored,) = json.loads((tmp_path / "run/verdict.json").read_text())["guard"]["promises"]
    assert stored["metric"] == "image_error" and stored["kept"]


def test_a_promise_on_misses_and_false_boxes_holds_on_fresh_images(worlds, tmp_path):
    world = worlds.Boxes(400, crowded=0.15, allowed=1, fresh=1000)
    guard = world.run(0, False, tmp_path / "run", max_error=0.05, methods="vanilla,vanilla+platt")
    fresh = world.apply(guard)[0].figures
    assert "5% of accepted images have more than 1 missed object or more than 1 false box" in guard.promise
    assert promise_of(tmp_path / "run").kept
    assert fresh["image_error"] <= 0.05 < 0.15 < fresh["images_wrong"] and fresh["images_answered"] > 0.6


def test_a_detectors_chance_of_a_right_image_is_calibrated(worlds, tmp_path):
    world = worlds.Boxes(400, crowded=0.15, allowed=0, fresh=2000)
    answers = world.run(0, False, tmp_path / "run", methods="vanilla,vanilla+platt")(
        [each[1] for each in world.fresh_set]
    )
    # Object n lies at x = 20 n, and the false boxes lie beyond the last.
    right = torch.tensor(
        [
            sorted(boxes[:, 0].tolist()) == list(range(0, 20 * len(objects), 20))
            for boxes, (objects, _) in zip(answers.boxes, world.fresh_set, strict=True)
        ]
    )
    for quarter in answers.image_confidence.argsort().chunk(4):
        assert abs(answers.image_confidence[quarter].mean() - right[quarter].float().mean()) < 0.1


def test_no_box_is_not_sure_where_every_held_out_image_held_an_object(worlds, tmp_path):
    guard = worlds.Boxes(100, lost=0).run(0, False, tmp_path / "run", methods="vanilla")
    answers = guard([np.zeros((0, 6)), np.array([[0, 0, 10, 10, 0.9, 0.0]])])
    assert answers.image_confidence[0] < 0.1 < 0.5 < answers.image_confidence[1]
    assert next(answers.rows())["image_reason"] == "unsure"


def test_an_empty_mask_is_not_sure_where_every_held_out_image_held_the_object():
    masks = torch.zeros(12, 8, 8, dtype=torch.int64)
    masks[:, 2:6, 2:6] = 1
    logits = 12 * torch.eye(2)[masks].movedim(3, 1) + torch.randn(
        12, 2, 8, 8, generator=torch.Generator().manual_seed(0)
    )
    guard = surefoot.score(logits, masks, methods="vanilla", guard="vanilla").guard
    utterly_sure_of_nothing = torch.tensor([30.0, -30]).view(1, 2, 1, 1).expand(1, 2, 8, 8)
    assert guard(utterly_sure_of_nothing).expected_dice < 0.1


def test_each_class_has_its_own_line_from_soft_to_real_dice():
    """Both classes look equally sure, but only half of the pixels that are predicted as the second belong to it."""
    predicted = torch.zeros(40, 8, 8, dtype=torch.int64)
    predicted[:20, :4], predicted[20:, :4] = 1, 2
    masks = predicted.clone()
    masks[20:, :2] = 0
    logits = 5 * torch.eye(3)[predicted].movedim(3, 1)
    guard = surefoot.score(logits, masks, kind="logits", methods="vanilla", guard="vanilla").guard
    assert guard(logits[[0, -1]]).expected_dice.tolist() == pytest.approx([1, 2 / 3], abs=0.06)


def test_predict_lists_the_worst_images_first(worlds, tmp_path, capsys):
    masks, boxes = worlds.Masks(30, fresh=20), worlds.Boxes(60, crowded=0.15, allowed=1)
    (tmp_path / "new").mkdir()
    for number, logits in enumerate(masks.fresh_set[0]):
        np.savez(tmp_path / f"new/{number}.npz", logits=logits.numpy())
    for world, new, column in ((masks, "new", "expected_dice"), (boxes, "test-boxes.json", "image_confidence")):
        guard = world.run(0, False, tmp_path / column, methods="vanilla")
        file = tmp_path / f"{column}.csv"
        assert main(["predict", str(tmp_path / column), str(tmp_path / new), "--csv", str(file)]) == 0
        with file.open() as lines:
            listed = {row["file"]: float(row[column]) for row in csv.DictReader(lines)}
        assert list(listed.values()) == sorted(listed.values()) != list(getattr(guard(tmp_path / new), column))
        assert len(listed) == len(Guard.load(tmp_path / column)(tmp_path / new))
    accepted = int(guard(tmp_path / new).image_accepted.sum())
    assert f"Whole images: Accepted {accepted}. Referred {60 - accepted} as unsure" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((9, 3), {"min_dice": 0.7}, "--min-dice does not apply to classification"),
        ((9, 3, 4, 4), {"allow_misses": 1}, "--allow-misses does not apply to segmentation. Use --min-dice"),
        ((9, 3, 4, 4), {"min_dice": 70}, "no share between 0 and 1"),
        ((9, 3), {"settings": {"guard.min_quality": 0.5}}, "is for masks and boxes"),
    ],
)
def test_a_tolerance_that_does_not_fit_is_refused(shape, options, message):
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with pytest.raises(InputError, match=message):
        surefoot.score(logits, logits.argmax(1), **options)
