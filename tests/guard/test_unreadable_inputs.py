"""A guard answers every input that it can, at any depth, and refers the others as unreadable."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from detection.scenes import squares, truth_of, written
from PIL import Image
from pixel_toys import Threshold, audit, blocks, photograph, write_set
from synthetic import colour_net, logits_and_labels, write_folders
from torch import nn

import surefoot
from surefoot import InputError
from surefoot.cli import main

MODELS = """
import torch
from pixel_toys import Threshold
from synthetic import colour_net


class NanOnWhite(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        output = self.inner(images)
        white = (images.flatten(1).amin(1) > 0.99).view(-1, *[1] * (output.dim() - 1))
        return torch.where(white, torch.nan, output)


class Finder(torch.nn.Module):
    def forward(self, images):
        scores = [torch.nan if image.min() > 0.99 else 0.5 + float(image.mean()) / 2 for image in images]
        return [{"boxes": torch.tensor([[0.0, 0, 9, 9]]), "scores": [each], "labels": [0]} for each in scores]


def classifier():
    return NanOnWhite(colour_net())


def segmenter():
    return NanOnWhite(Threshold())


def detector():
    return Finder()
"""


@pytest.fixture(scope="module", params=["classifier", "segmenter", "detector"])
def audited(request, tmp_path_factory):
    """The results, and the start of a command that predicts with their guard."""
    home = tmp_path_factory.mktemp(request.param)
    model, data = f"{written(home / 'models.py', MODELS)}:{request.param}", home / "set"
    if request.param == "detector":
        results = audit(model, squares(data), classes=["red", "green"], out=home / "run")
    else:
        write_folders(data, per_class=8) if request.param == "classifier" else write_set(data)
        results = audit(model, data, out=home / "run")
    return results, ["predict", str(home / "run"), "--model", model]


def noise(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    return path


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def rows_of(file):
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def test_every_image_is_answered_whatever_its_folder_is_called(audited, tmp_path):
    folders = "train/a", "test/a", "val", "monday/deep/er"
    files = [str(noise(tmp_path / folder / f"{number}.png")) for folder in folders for number in range(2)]
    assert sorted(audited[0].guard(tmp_path).file) == sorted(files)


@pytest.fixture
def mixed(tmp_path):
    """Fifteen files, of which the first, one in the middle and the last cannot be answered."""
    files = [noise(tmp_path / "new" / f"{number:02}.jpg", number) for number in range(15)]
    truncate(files[0])
    Image.new("RGB", (16, 16), "white").save(files[7])
    files[14].write_text("no image")
    return files


def test_bad_inputs_keep_their_places_and_change_no_other_answer(audited, mixed):
    guard, good = audited[0].guard, mixed[1:7] + mixed[8:14]
    answers, alone = guard(mixed), guard(good)
    assert answers.file == list(map(str, mixed)) and answers.unreadable.nonzero()[:, 0].tolist() == [0, 7, 14]
    assert "00.jpg" in answers.errors[0] and "NaN" in answers.errors[7]
    assert not any(answers.accepted[position].any() for position in (0, 7, 14))
    assert [at for at, reason in enumerate(answers.reason) if reason == "unreadable"] == [0, 7, 14]
    for own, expected in zip(answers.readable().confidence, alone.confidence, strict=True):
        torch.testing.assert_close(own, expected)
    assert guard.survey(answers).images == 12
    assert guard.survey(answers).estimate == pytest.approx(guard.survey(alone).estimate)


def test_predict_writes_a_row_for_each_bad_input(audited, mixed, tmp_path, capsys):
    files = ["--csv", str(tmp_path / "a.csv"), "--json", str(tmp_path / "a.json")]
    maps = ["--maps", str(tmp_path / "maps")] if "segmenter" in audited[1][-1] else []
    assert main([*audited[1], str(mixed[0].parent), *files, *maps]) == 0
    rows = rows_of(tmp_path / "a.csv")
    if "classifier" not in audited[1][-1]:  # whole images are listed worst first
        assert [row["reason"] for row in rows[:3]] == ["unreadable"] * 3
        rows.sort(key=lambda row: row["file"])
    assert [row["file"] for row in rows] == list(map(str, mixed))
    referred = [(row["label"], row["accepted"]) for row in rows if row["reason"] == "unreadable"]
    assert referred == [("", "false")] * 3 and all(row["confidence"] for row in rows[1:7])
    assert json.loads((tmp_path / "a.json").read_text())["answers"][0]["confidence"] is None
    assert "Referred 3 as unreadable" in capsys.readouterr().out
    assert len(list(tmp_path.glob("maps/prediction/*"))) == (12 if maps else 0)


def test_nothing_to_answer_is_an_error(audited, mixed):
    with pytest.raises(InputError, match=r"None of the 2 inputs .*00\.jpg"):
        audited[0].guard([mixed[0], mixed[14]])


def test_images_in_memory_are_referred_alike(audited, mixed):
    pixels = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    pixels[1, 0, 0, 0], pixels[2] = torch.nan, 1
    assert audited[0].guard(pixels).unreadable.tolist() == [False, True, True, False]
    with Image.open(mixed[1]) as whole, Image.open(noise(mixed[0].with_suffix(".png"))) as cut:
        cut.fp.close()
        assert audited[0].guard([cut, whole]).unreadable.tolist() == [True, False]


def test_a_damaged_image_of_a_list_of_files_is_referred(mixed, tmp_path):
    guard = audit(colour_net(), write_folders(tmp_path / "set", per_class=5)).guard
    listed = written(tmp_path / "new.csv", "file\nnew/00.jpg\nnew/01.jpg\n")
    assert guard(listed).unreadable.tolist() == [True, False]


def test_a_damaged_volume_is_referred(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    for folder, case in ((folder, case) for folder in ("images", "masks") for case in range(3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        nibabel.Nifti1Image(blocks(case, (8, 12, 4)), np.eye(4)).to_filename(tmp_path / folder / f"{case}.nii.gz")
    torch.manual_seed(0)
    guard = audit(nn.Conv3d(1, 3, 1), tmp_path).guard
    truncate(tmp_path / "images" / "1.nii.gz")
    answers = guard(tmp_path / "images", axes="xyz")
    assert answers.unreadable.tolist() == [False, True, False] and answers.mask.shape == (3, 8, 12, 4)


def test_saved_masks_are_answered_at_any_depth_around_damaged_files(tmp_path):
    masks = torch.from_numpy(np.stack([blocks(seed, (8, 8)) for seed in range(10)]))
    logits = Threshold()(torch.from_numpy(photograph(masks.numpy())).float()[:, None]).detach()
    guard = surefoot.score(logits, masks, kind="logits", methods="vanilla").guard
    files = [tmp_path / folder / f"{number}.npz" for folder in ("monday/late", "test") for number in range(3)]
    for file, values in zip(files, logits, strict=False):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, logits=values * (np.nan if file == files[4] else 1))
    truncate(files[1])
    answers = guard(tmp_path)
    assert answers.file == list(map(str, files)) and sorted(answers.errors) == [1, 4]
    assert torch.equal(answers.readable().mask, logits[[0, 2, 3, 5]].argmax(1))
    logits[3, 1, 2, 2] = torch.nan
    assert sorted(guard(logits).errors) == sorted(guard(logits.numpy()).errors) == [3]


def test_saved_boxes_are_answered_around_a_damaged_file(tmp_path):
    truth = written(tmp_path / "truth.json", truth_of([(n, 1, [0, 0, 10, 10]) for n in range(12)], 12))
    for number in range(12):
        written(tmp_path / "saved" / f"{number}.txt", f"0 0.{number + 80} 0 0 10 10\n")
    guard = surefoot.score(tmp_path / "saved", truth, methods="vanilla").guard
    whole = guard(tmp_path / "saved")
    written(tmp_path / "saved" / "3.txt", "0 0.9 0 0")
    answers = guard(tmp_path / "saved")
    assert [answers.file[at] for at in answers.errors] == [str(tmp_path / "saved" / "3.txt")]
    assert answers.readable().file == [name for name in whole.file if name != "3"]
    tables = [torch.tensor([[0, 0, 10, 10, score, 0]]) for score in (0.9, torch.nan, 0.8)]
    assert guard(tables).unreadable.tolist() == [False, True, False]
    for day in ("monday", "test"):
        shutil.copytree(tmp_path / "saved", tmp_path / "days" / day / "labels")
    assert len(set(guard(tmp_path / "days").file)) == 24


def test_a_damaged_file_of_logits_among_several_is_referred(tmp_path):
    logits, labels = logits_and_labels(100, classes=3)
    guard, files = surefoot.score(logits, labels, methods="vanilla").guard, [tmp_path / "a.npz", tmp_path / "b.npz"]
    for file in files:
        np.savez(file, logits=logits[:4])
    truncate(files[0])
    assert guard(files).unreadable.tolist() == [True] + [False] * 4
    expected, logits[2, 0] = guard(logits[:4]).probs[[0, 1, 3]], torch.nan
    assert guard(logits[:4]).unreadable.tolist() == [False, False, True, False]
    torch.testing.assert_close(guard(logits[:4]).readable().probs, expected)
    np.savez(files[0], logits=logits[:4])
    torch.testing.assert_close(guard(files[0]).readable().probs, expected)
