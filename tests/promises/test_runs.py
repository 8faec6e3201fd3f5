"""Whole runs. Each guard is then tried on fresh data, by counting done here."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
import torch
from synthetic import colour_net, logits_and_labels, read_metrics, write_folders
from torch.nn import functional

import surefoot
from surefoot.cli import main
from surefoot.core.images import Batch
from surefoot.core.predictions import Predictions
from surefoot.engine import runs
from surefoot.engine.building import timing
from surefoot.tasks.deciders import BoxDecider
from surefoot.tasks.segmentation.metrics.sampling import drawn_pixels


@pytest.fixture
def guards(monkeypatch):
    """The guard of each run so far."""
    made, run = [], runs.run_experiment

    def recording(*arguments):
        made.append((result := run(*arguments))[1])
        return result

    monkeypatch.setattr(runs, "run_experiment", recording)
    return made


def decide(guard, logits):
    output = Predictions(logits)
    for stage in guard.pipeline.stages:
        output = stage(output)
    return output.decision


def defects(count, seed):
    """Class 1 is 2% of all, and always answering 0 would nearly do."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, generator=generator) < 0.02).long()
    odds = 2.5 * (torch.randn(count, generator=generator) + 2.5 * labels) - 7
    return torch.stack([-odds, odds], 1), labels


def test_both_promises_hold_on_fresh_data_and_all_images_are_still_compared(guards):
    logits, labels = defects(12_000, 0)
    results = surefoot.score(logits, labels, max_error=0.01, max_miss={1: 0.05})
    assert [promise.kept for promise in results.findings.guard.promises] == [True, True]
    assert results["accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())
    logits, labels = defects(100_000, 1)
    decision = decide(guards[0], logits)
    slipped = decision.accepted & (decision.label != labels)
    assert (logits.argmax(1) != labels)[labels == 1].float().mean() > 0.5
    assert slipped[labels == 1].float().mean() <= 0.05
    assert slipped.sum() / decision.accepted.sum() <= 0.01
    assert decision.accepted.float().mean() == pytest.approx(results.estimate("answered", "guard").value, abs=0.02)
    assert decision.accepted.float().mean() > 0.4


def test_reserved_labels_move_nothing_that_is_fitted_or_chosen(guards):
    logits, labels = logits_and_labels(600, sharpness=2)
    options = {"max_error": 0.3, "methods": "vanilla,vanilla+vector"}
    first = surefoot.score(logits, labels, **options)
    reserved = torch.ones(600, dtype=torch.bool)
    reserved[[int(name) for name in guards[0].held_out.images.ids]] = False
    second = surefoot.score(logits, labels.where(~reserved, (labels + 1) % 5), **options)
    assert reserved.sum() == 450
    assert (first.findings.advice, first.findings.methods) == (second.findings.advice, second.findings.methods)
    assert [results.findings.guard.promises[0].kept for results in (first, second)] == [True, False]


def test_a_promise_that_the_test_set_contradicts_is_flagged():
    logits, labels = logits_and_labels(1000)
    easy = {"validation": logits + 1, "validation_truth": logits.argmax(1)}
    assert "The clean test images contradict it" in surefoot.score(logits, labels, max_error=0.02, **easy).verdict


def test_600_images_get_a_guard_and_the_truth_about_the_promise(tmp_path, capsys):
    logits, labels = defects(600, 0)
    np.savez(tmp_path / "saved.npz", logits=logits, labels=labels)
    promises = ["--max-error", "0.005", "--max-miss", "1=0.05"]
    assert main(["score", str(tmp_path / "saved.npz"), *promises, "--out", str(tmp_path / "run")]) == 1
    guard = surefoot.Results.load(tmp_path / "run").findings.guard
    assert [promise.kept for promise in guard.promises] == [False, False]
    assert all(promise.needed > 1200 for promise in guard.promises)
    assert "0.5% of" not in guard.promise
    assert capsys.readouterr().out.count("Not promised") == 2
    assert read_metrics(tmp_path / "run")["guard", "test", "none", "0", "answered"][0] > 0.5


def test_copies_in_a_group_count_once(tmp_path):
    logits, labels = logits_and_labels(60, sharpness=4)
    labels = logits.argmax(1)
    np.savez(
        tmp_path / "a.npz", logits=logits.repeat(20, 1), labels=labels.repeat(20), group=np.tile(np.arange(60), 20)
    )
    (promise,) = surefoot.score(tmp_path / "a.npz", max_error=0.02).findings.guard.promises
    assert (promise.groups, promise.kept) == (30, False)
    assert promise.bound >= 1 - 0.05 ** (1 / 30)


@pytest.mark.parametrize("kind", ["lac", "aps"])
def test_sets_by_class_cover_the_rare_class(guards, kind):
    surefoot.score(*defects(10_000, 0), settings={"guard": {"sets": kind, "per_class": True, "coverage": 0.9}})
    logits, labels = defects(100_000, 1)
    covered = decide(guards[0], logits).prediction_set.gather(1, labels[:, None])[:, 0].float()
    assert covered[labels == 0].mean() > 0.89
    assert 0.85 < covered[labels == 1].mean() < 0.95


def test_a_handful_of_images_gives_a_guard_that_claims_nothing(guards):
    results = surefoot.score(*logits_and_labels(3), max_error=0.1, max_miss="0=0.1")
    assert results.findings.guard.promise == "No guarantee."
    assert decide(guards[0], torch.randn(4, 5)).prediction_set.all()
    assert "too few images to rule 5 classes out" in results._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 2}, "max_error"),
        ({"max_miss": 0.05}, "needs a class"),
        ({"max_miss": "cat=0.05"}, "Unknown --max-miss class 'cat'"),
        ({"max_miss": "cat"}, "max_miss"),
        ({"guard": "mc-dropout"}, "needs the model itself"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.score(*logits_and_labels(50), **options)


def lesions(count, seed):
    generator = torch.Generator().manual_seed(seed)
    field = functional.interpolate(torch.randn(count, 1, 4, 4, generator=generator), (16, 16), mode="bilinear")
    odds = (
        4 * (field - 0.6)
        + torch.randn(field.shape, generator=generator)
        + torch.randn(count, 1, 1, 1, generator=generator)
    )
    return torch.cat([torch.zeros_like(odds), odds], 1), (field[:, 0] > 0.5).long()


def test_masks_grow_until_little_is_missed_at_a_cost_in_false_alarms(guards):
    results = surefoot.score(*lesions(80, 0), max_miss=0.1)
    logits, masks = lesions(1000, 1)

    def missed(labels):
        return ((masks > labels).sum((1, 2)) / masks.sum((1, 2))).nanmean()

    decision = decide(guards[0], logits)
    assert torch.equal(decision.label, logits.argmax(1))
    grown = decision.label | decision.suspected[:, 0]
    assert missed(logits.argmax(1)) > 0.2
    assert 0.03 < missed(grown) < 0.14
    alarms = results.estimate("false_alarms:foreground", "guard").value
    assert alarms == pytest.approx(grown[masks == 0].float().mean().item(), abs=0.05)
    assert "On average" in results.verdict


@pytest.mark.parametrize("sizes", [((3, 5), (7, 9)), ((2, 3, 4), (4, 5, 6))])
def test_drawn_pixels_are_those_of_the_interpolated_logits(sizes):
    small, large = sizes
    logits, places = torch.randn(1, 2, *small), torch.arange(np.prod(large)).view(1, *large)
    zero = torch.zeros(1, dtype=torch.int64)
    sample = drawn_pixels(
        Predictions(logits), Batch(None, places - 1, zero, zero, zero), 500
    )  # the first pixel is void
    whole = functional.interpolate(logits, large, mode="bilinear" if len(large) == 2 else "trilinear")
    assert sample.truth.min() == 0
    torch.testing.assert_close(sample.output.logits, whole[0].flatten(1).T[sample.truth + 1])


def test_weak_boxes_are_shown_until_few_objects_are_missed(tmp_path, guards):
    scores, box = np.random.default_rng(0).random(200), {"category_id": 1, "bbox": [0, 0, 10, 10]}
    truth = {
        "images": [{"id": n, "width": 50, "height": 50} for n in range(1, 201)],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"id": n, "image_id": n, **box} for n in range(1, 201)],
    }
    found = [{"image_id": n + 1, "score": score, **box} for n, score in enumerate(scores)]
    found += [{**each, "score": each["score"] / 2, "bbox": [30, 30, 10, 10]} for each in found]
    for name, content in (("truth.json", truth), ("found.json", found)):
        (tmp_path / name).write_text(json.dumps(content))
    results = surefoot.score(tmp_path / "found.json", tmp_path / "truth.json", max_miss="cell=0.1")
    # 200 objects, all found, leave room for 1.7% that no box finds. With 15 missed, 16 / 201 is within the rest.
    cut_off = np.sort(scores)[15]
    decider = guards[0].pipeline.stages[-1]
    assert isinstance(decider, BoxDecider)
    assert decider.tensors["class_score"].item() == pytest.approx(cut_off, abs=1e-4)
    assert results.estimate("missed:cell", "guard").value == pytest.approx(15 / 200, abs=0.02)
    assert results.estimate("false_boxes:cell", "guard").value == pytest.approx((scores / 2 > cut_off).mean())


def test_an_audit_passes_each_image_once_and_says_where_the_promise_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_time", lambda *_: 1e-3)
    net, seen = colour_net(), Counter()
    net[0].register_forward_hook(
        lambda _, inputs, __: seen.update(
            inputs[0][:, 0].sum((1, 2)).mul(255).round().add(inputs[0][:, 0, 0, 0] / 2).tolist()
        )
    )

    def swap(images, strength):
        return images.flip(1)

    photos = write_folders(tmp_path / "photos", per_class=80)
    options = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": {swap: [1]}, "progress": False}
    results = surefoot.audit(net, photos, max_error=0.2, out=tmp_path / "run", **options)
    assert len(seen) > 470  # each image, clean and shifted
    assert sum(count > 1 for count in seen.values()) < 60  # a few dozen show what the network's outputs mean
    assert "It breaks under swap" in results.verdict
    with (tmp_path / "run" / "guard_classes.csv").open() as file:
        assert {row["class"] for row in csv.DictReader(file)} == {"blue", "green", "red"}


def test_the_report_counts_what_the_guard_does_where_confidences_tie():
    logits, labels = logits_and_labels(2000, 2)
    hard = torch.eye(2)[logits.argmax(1)] * 0.8 + 0.1
    results = surefoot.score(hard, labels, max_miss={1: 0.1})
    assert results.findings.guard.promises[0].kept
    assert results.estimate("missed:1", "guard").value == 0
    answered = results.guard(hard).accepted.float().mean().item()
    assert results.estimate("answered", "guard").value == pytest.approx(answered, abs=0.04)


def test_thresholds_set_on_a_validation_set_are_not_reused_when_it_is_the_test_set(tmp_path):
    for seed, name in enumerate(("validation", "test")):
        logits, labels = logits_and_labels(300, seed=seed)
        np.savez(tmp_path / f"{name}.npz", logits=logits.numpy(), labels=labels.numpy())
    surefoot.score(tmp_path / "test.npz", validation=tmp_path / "validation.npz", out=tmp_path / "run")
    again, fresh = (surefoot.score(tmp_path / "validation.npz", out=out) for out in (tmp_path / "run", None))
    assert again.estimate("set_size", "guard").value == fresh.estimate("set_size", "guard").value


def test_a_segmenters_guard_reads_raw_logits_though_no_compared_method_does():
    logits, masks = lesions(40, 0)
    masks[:, :5] = 1 - masks[:, :5]
    logits = 3 * logits + 20 * (logits.argmax(1) == masks)[:, None]
    options = {"guard": "vanilla+temperature+energy", "max_error": 0.2}
    alone, listed = (
        surefoot.score(logits, masks, methods=["vanilla", name], **options)
        for name in ("vanilla+temperature", options["guard"])
    )
    assert alone.estimate("answered", "guard").value == listed.estimate("answered", "guard").value < 1
    assert torch.equal(alone.guard(logits).accepted, listed.guard(logits).accepted)


def test_one_group_is_promised_nothing_and_its_figures_are_the_guards(tmp_path):
    logits, labels = logits_and_labels(400, 2)
    np.savez(tmp_path / "test.npz", logits=logits.numpy(), labels=labels.numpy(), groups=["a"] * 400)
    results = surefoot.score(tmp_path / "test.npz", max_miss={1: 0.1}, out=tmp_path / "run")
    answered = results.guard(logits).accepted.float().mean().item()
    assert results.estimate("answered", "guard").value == pytest.approx(answered) and answered < 0.9
    assert results.guard.promise == "No guarantee."
    assert "which flatters it" in (tmp_path / "run" / "report.html").read_text()
