"""Identical images are one group; saved outputs that merely tie are not."""

import json
import shutil

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from synthetic import colour_net, write_folders
from torch.utils.data import TensorDataset

import surefoot
from surefoot.core.images import ImageSet
from surefoot.data.copies import groups_of
from surefoot.data.splits import found_in, hold_out

PLAIN = {"methods": "vanilla", "shifts": "none", "progress": False, "mean": 0, "std": 1}


def outputs(count, classes, seed=0, scale=3):
    """Calibrated logits and their labels."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, scale, (count, classes)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def softmax(logits):
    return torch.from_numpy(logits).softmax(1).numpy()


def groups_found(values, labels):
    return surefoot.score(values, labels, methods="vanilla").findings.groups


def test_copied_files_are_one_group_and_conflicting_labels_are_named(tmp_path):
    photos = write_folders(tmp_path / "photos")
    files = sorted(photos.rglob("*.png"))
    for path in files:
        shutil.copy(path, path.with_stem(f"{path.stem}-again"))
    shutil.copy(files[0], photos / "red/stray.png")
    findings = surefoot.audit(colour_net(), photos, **PLAIN).findings
    assert (findings.images["test"], findings.groups) == (2 * len(files) + 1, len(files))
    assert any("different labels" in text and "red/stray.png" in text for text in findings.warnings)


def test_copies_in_a_dataset_do_not_narrow_an_interval():
    images, labels = torch.rand(30, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(30) % 3
    once, often = (
        surefoot.audit(colour_net(), TensorDataset(images.repeat(times, 1, 1, 1), labels.repeat(times)), **PLAIN)
        for times in (1, 10)
    )
    assert often.findings.groups == 30
    assert often.estimate("accuracy").low == pytest.approx(once.estimate("accuracy").low, abs=0.01)


def test_copies_certify_no_promise():
    logits, _ = outputs(30, 10)
    results = surefoot.score(logits.repeat(30, 0), logits.argmax(1).repeat(30), max_error=0.05, methods="vanilla")
    assert results.findings.groups == 30
    assert results.estimate("accuracy").low < 0.9
    assert not any(promise.kept for promise in results.findings.guard.promises)


PRECISE = {
    "ten logits": (10, lambda logits: logits),
    "ten rounded logits": (10, lambda logits: logits.round(2)),
    "five logits in half precision": (5, lambda logits: logits.astype(np.float16)),
    "three probabilities": (3, softmax),
    "two logits": (2, lambda logits: logits),
    "two probabilities": (2, softmax),
    "one logit": (2, lambda logits: logits[:, 1] - logits[:, 0]),
    "one probability": (2, lambda logits: softmax(logits)[:, 1]),
}


@pytest.mark.parametrize("form", PRECISE)
def test_identical_precise_rows_are_copies(form):
    classes, saved = PRECISE[form]
    logits, labels = outputs(30, classes, scale=2)
    assert groups_found(saved(logits).repeat(10, 0), labels.repeat(10)) == 30


def in_steps(logits):
    """As isotonic regression leaves them: a few values, each at full precision."""
    chance = softmax(logits)[:, 1]
    steps = np.sort(np.random.default_rng(0).random(16))
    return steps[abs(chance[:, None] - steps).argmin(1)]


TIED = {
    "one-hot": (10, lambda logits: np.eye(10)[logits.argmax(1)]),
    "one confidence": (3, lambda logits: softmax(np.eye(3)[logits.argmax(1)] * 4.321)),
    "two decimals": (10, lambda logits: softmax(logits * 3).round(2)),
    "four decimals": (2, lambda logits: softmax(logits)[:, 1].round(4)),
    "six decimals": (2, lambda logits: softmax(logits.astype(float) + np.array([8, 0])).round(6)),
    "rounded logits": (3, lambda logits: (logits / 3).round(1)),
    "bytes": (2, lambda logits: (softmax(logits)[:, 1] * 255).round() / 255),
    "quantised logits": (2, lambda logits: softmax((logits / 0.1371).round() * 0.1371)),
    "half precision": (2, lambda logits: softmax(logits)[:, 1].astype(np.float16)),
    "saturated": (2, lambda logits: softmax(logits * 8)[:, 1]),
    "saturated rows": (3, lambda logits: softmax(logits * 40)),
    "steps": (2, in_steps),
    "constant": (10, lambda logits: logits[:1].repeat(len(logits), 0)),
}


@pytest.mark.parametrize("form", TIED)
def test_rows_that_merely_tie_are_not_copies(form):
    classes, saved = TIED[form]
    logits, labels = outputs(1000, classes)
    values = saved(logits)
    assert len(np.unique(values, axis=0)) < 1000
    assert groups_found(values, labels) == 1000


def test_copied_rows_are_left_out_of_the_validation_outputs():
    logits, labels = outputs(100, 10)
    results = surefoot.score(logits[:60], labels[:60], validation=logits[50:], validation_truth=labels[50:])
    assert results.findings.images == {"validation": 40, "test": 60}


def test_identical_maps_are_copies_unless_they_are_blank(tmp_path):
    maps = torch.randn(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    maps[6:] = torch.tensor([2.5, 0.1, 0.1])[:, None, None]
    maps = torch.cat([maps, maps[:6]])
    assert groups_found(maps, maps.argmax(1)) == 8


def named(digests, groups):
    ids = [str(number) for number in range(len(digests))]
    return ImageSet("set", ids, None, None, [name.encode() for name in digests], groups=groups and list(groups))


def test_copies_join_the_groups_that_hold_them():
    assert groups_of(named("uvvwwx", "AABBCD")) == list("AAAAAD")
    assert found_in(named("uvwx", "AABB"), named("u", None)).tolist() == [True, True, False, False]


def test_a_blank_slice_in_every_scan_does_not_make_them_one():
    digests = ["blank" if number % 10 == 0 else str(number) for number in range(100)]
    assert len(set(groups_of(named(digests, [str(number // 10) for number in range(100)])))) == 10


def test_a_validation_set_cut_from_training_shares_no_image_with_it():
    rest, held = hold_out(named([str(number % 20) for number in range(200)], None), 0.25, seed=0)
    assert len(held) == 50
    assert not set(rest.digests) & set(held.digests)


def test_copies_with_different_masks_are_named(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number, (shade, marked) in enumerate([(0, 4), (0, 8), (90, 4), (90, 4), (200, 4)]):
        Image.new("L", (16, 16), shade).save(tmp_path / f"images/{number}.png")
        Image.fromarray(np.tri(16, k=-marked, dtype=np.uint8)).save(tmp_path / f"masks/{number}.png")
    findings = surefoot.audit(torch.nn.Conv2d(1, 2, 1), tmp_path, **PLAIN).findings
    assert findings.groups == 3
    assert any("different labels: 0 = 1." in text for text in findings.warnings)


def test_copied_files_of_maps_are_one_group(tmp_path):
    rng = np.random.default_rng(0)
    for folder in ("outputs", "masks"):
        (tmp_path / folder).mkdir()
    maps = rng.normal(size=(6, 2, 8, 8)).astype(np.float32)
    for number, logits in enumerate([*maps, *maps[:3]]):
        np.savez(tmp_path / f"outputs/case{number}.npz", logits=logits)
        Image.fromarray(logits.argmax(0).astype(np.uint8)).save(tmp_path / f"masks/case{number}.png")
    assert groups_found(tmp_path / "outputs", tmp_path / "masks") == 6


def test_identical_boxes_are_copies_but_images_with_no_box_are_not(tmp_path):
    corners = np.random.default_rng(0).uniform(10, 40, (4, 4)).round(2).tolist()
    boxes = [{"image_id": number, "category_id": 1, "bbox": corners[number % 4]} for number in range(8)]
    truth = {
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 99, "height": 99} for number in range(11)],
        "annotations": [box | {"id": number} for number, box in enumerate(boxes)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "found.json").write_text(json.dumps([box | {"score": 0.87} for box in boxes]))
    assert groups_found(tmp_path / "found.json", tmp_path / "truth.json") == 4 + 3


def test_copies_in_a_parquet_file_are_one_group(tmp_path):
    files = sorted(write_folders(tmp_path / "photos").rglob("*.png"))[:12] * 3
    table = pyarrow.table({"image": [path.read_bytes() for path in files], "label": [0, 1, 2] * 12})
    parquet.write_table(table, tmp_path / "photos.parquet")
    assert surefoot.audit(colour_net(), tmp_path / "photos.parquet", **PLAIN).findings.groups == 12
