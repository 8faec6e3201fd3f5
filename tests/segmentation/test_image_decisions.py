"""A segmenter's guard accepts or refers a whole image by its expected Dice, and the report measures that decision."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from pixel_toys import Threshold, audit, write_set

import surefoot
from surefoot import Guard
from surefoot.cli import main

FOUND, MISSED, EMPTY = range(3)


def cases(kinds, seed=0, trace=2.0):
    """Logits and masks. A missed object is missed confidently: it raises the logit of -9 only by `trace`."""
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.as_tensor(kinds)
    masks = torch.zeros(len(kinds), 16, 16, dtype=torch.int64)
    masks[kinds != EMPTY, 4:10, 4:10] = 1
    lift = torch.tensor([16.0, trace, 0])[kinds, None, None]
    return (masks * lift - 9 + 0.2 * torch.randn(masks.shape, generator=generator))[:, None], masks


def scored(kinds, trace=2.0, **options):
    return surefoot.score(*cases(kinds, trace=trace), methods="vanilla", guard="vanilla", **options)


def test_an_empty_mask_is_accepted_only_where_the_image_is_likely_to_be_empty(tmp_path):
    results = scored([FOUND, MISSED, EMPTY] * 30, out=tmp_path)
    rows = list(Guard.load(tmp_path)(cases([FOUND, MISSED, EMPTY], seed=1)[0]).rows())
    assert [row["accepted"] for row in rows] == [True, False, True]
    assert [row["expected_dice"] for row in rows] == pytest.approx([1, 0, 1], abs=0.25)
    assert [row["confidence"] for row in rows] == [row["expected_dice"] for row in rows]
    figures = [results.estimate(name, "guard").value for name in ("images_answered", "answered_dice", "referred_dice")]
    assert figures == pytest.approx([2 / 3, 1, 0])
    with (tmp_path / "cases.csv").open() as file:
        assert [float(row["dice"] or 1) for row in csv.DictReader(file)] == [0] * 30 + [1] * 60


@pytest.mark.parametrize(("missed", "empty"), [(30, 10), (4, 36)])
def test_where_a_miss_leaves_no_trace_an_empty_mask_expects_the_share_that_were_right(missed, empty):
    guard = scored([FOUND] * 40 + [MISSED] * missed + [EMPTY] * empty, trace=0).guard
    expected = guard(cases([EMPTY] * 20, seed=1)[0]).expected_dice
    assert float(expected.mean()) == pytest.approx(empty / (missed + empty), abs=0.05)


def test_a_class_that_is_never_found_lowers_the_expected_dice():
    logits, masks = cases([FOUND] * 40)
    masks[:, 12:14, 12:14] = 2
    logits = torch.cat([torch.zeros_like(logits), logits, torch.full_like(logits, -9)], dim=1)
    results = surefoot.score(logits, masks, methods="vanilla", guard="vanilla")
    assert results.guard(logits[:1]).expected_dice.item() == pytest.approx(results["dice"], abs=0.02) == 0.5


def test_the_report_measures_what_the_guard_does_at_the_chosen_threshold(tmp_path):
    pairs = [
        pair
        for seed, noise in enumerate((0.02, 0.1, 0.2))
        for pair in write_set(tmp_path / "test", [(16, 24)] * 3, f"images/{seed}", f"masks/{seed}", noise, seed)
    ]
    write_set(tmp_path / "validation", seed=20)
    shares = []
    for least in (0, 0.95, 1):
        options = {"validation": tmp_path / "validation", "guard": "vanilla", "out": tmp_path / "run"}
        results = audit(Threshold(), tmp_path / "test", settings={"guard.min_quality": least}, **options)
        answers = results.guard([image for image, _ in pairs])
        accepted = [row["accepted"] for row in answers.rows()]
        assert accepted == (answers.expected_dice >= least).tolist()
        shares.append(results.estimate("images_answered", "guard").value)
        assert shares[-1] == pytest.approx(np.mean(accepted))
    assert 1 == shares[0] > shares[1] > shares[2] == 0


def test_the_prediction_is_the_plain_mask_and_each_miss_level_has_its_own_map(tmp_path):
    pairs = write_set(tmp_path / "set", [(16, 16)] * 100, noise=0.2)
    (tmp_path / "net.py").write_text("from pixel_toys import Threshold as build")
    model = f"{tmp_path}/net.py:build"
    guard = audit(model, tmp_path / "set", guard="vanilla", max_miss={"1": 0.1, "2": 0.1}, out=tmp_path / "run").guard
    arguments = tmp_path / "run", tmp_path / "set/images/7.png", "--model", model, "--maps", tmp_path / "maps"
    assert main(["predict", *map(str, arguments)]) == 0
    image = pairs[7][0]
    plain, answers = Threshold()(image).argmax(0), guard(image)
    assert np.array_equal(Image.open(tmp_path / "maps/prediction/7.png"), plain)
    assert answers.suspected_classes == ("1", "2")
    for suspected, number in zip(answers.suspected[0], (1, 2), strict=True):
        assert np.array_equal(Image.open(tmp_path / f"maps/suspected-{number}/7.png"), suspected)
        assert suspected.any() and not (suspected & ((plain == number) | answers.accepted[0])).any()


def test_the_exported_graph_makes_the_same_decision(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    images = torch.stack([image for image, _ in write_set(tmp_path / "set", [(8, 8)] * 40, noise=0.2)])
    model = Threshold(levels=(0.11, 0.52, 0.93))
    guard = audit(model, tmp_path / "set", min_dice=0.75, guard="vanilla", max_miss=0.2).guard
    guard.export(tmp_path / "guard.onnx")
    names = ["expected_dice", "image_accepted", "suspected"]
    found = runtime.InferenceSession(tmp_path / "guard.onnx").run(names, {"images": images.numpy()})
    answers = guard(images)
    assert 0 < answers.image_accepted.sum() < len(images)
    for name, values in zip(names, found, strict=True):
        torch.testing.assert_close(torch.from_numpy(values), getattr(answers, name), atol=1e-4, rtol=0)
