"""The advice never buys accuracy with a class, and does not withhold a remedy that is free."""

import numpy as np
import pytest
import torch

import surefoot
from surefoot.core.metric import Estimate, Evaluation
from surefoot.engine.advice import advise


def defects(count, seed, share=0.015):
    """An overconfident model, trained on balanced classes. It finds two defects in three, with many false alarms."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(count) < share * count).astype(int)
    evidence = rng.normal(labels - 0.5)
    return np.stack([-evidence, evidence], 1), labels


@pytest.mark.parametrize(("validation", "calibrator"), [(0, "auto"), (2000, "auto"), (300, "vector")])
def test_no_calibrator_is_advised_that_stops_finding_defects(validation, calibrator):
    method = f"vanilla+{calibrator}"
    held_out = dict(zip(("validation", "validation_truth"), defects(validation, 1), strict=True)) if validation else {}
    results = surefoot.score(*defects(2000, 0), methods=f"vanilla,vanilla+temperature,{method}", **held_out)
    assert results.estimate("accuracy", method).value > 0.97 > results.estimate("accuracy", "vanilla").value
    advice = results.findings.advice
    assert advice.any_cost.method == "vanilla+temperature"
    assert calibrator not in results.findings.guard.method
    (barred,) = advice.passed_over
    assert (barred.method, barred.label, barred.metric, barred.tempting) == (method, 1, "recall", True)
    assert barred.after < 0.1


def test_many_rare_classes_are_not_given_up_either():
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.zeros(1500, int), np.arange(60) % 20 + 1])
    logits = rng.normal(size=(len(labels), 21)) + 1.5 * np.eye(21)[labels]
    advice = surefoot.score(logits, labels, methods="vanilla,vanilla+vector").findings.advice
    assert advice.any_cost.method == "vanilla"
    assert [each.method for each in advice.passed_over] == ["vanilla+vector"]


def test_no_calibrator_is_advised_that_erases_a_small_structure():
    generator = torch.Generator().manual_seed(0)
    masks = (torch.rand(30, 32, 32, generator=generator) < 0.02).long()
    evidence = torch.randn(masks.shape, generator=generator) + 1.2 * masks - 1.6
    results = surefoot.score(torch.stack([-evidence, evidence], 1), masks, methods="vanilla,vanilla+vector")
    (barred,) = results.findings.advice.passed_over
    assert (barred.method, barred.label, barred.metric) == ("vanilla+vector", 1, "iou")


def calibrated(count, classes=10, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_an_ensemble_that_helps_is_still_advised():
    logits, labels = calibrated(2000, classes=50)
    members = logits + np.random.default_rng(1).normal(0, 2, (4, *logits.shape))
    advice = surefoot.score(members, labels).findings.advice
    assert advice.any_cost.method.startswith("ensemble")
    assert not advice.passed_over


def test_temperature_is_advised_where_too_few_images_show_its_gain():
    logits, labels = calibrated(150)
    advice = surefoot.score(logits * 1.2, labels, methods="vanilla,vanilla+temperature,vanilla+auto").findings.advice
    assert "vanilla" in advice.any_cost.tied
    assert advice.one_pass.method == advice.any_cost.method == "vanilla+temperature"


def test_temperature_is_advised_where_only_the_bare_model_ties_with_a_dearer_best():
    logits, labels = calibrated(200)
    methods = "vanilla,vanilla+temperature,ensemble"
    findings = surefoot.score(np.stack([logits, logits[::-1]]), labels, methods=methods).findings
    luck = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    losses = {"vanilla": (1.0, 0.03), "vanilla+temperature": (1.0, 0.01), "ensemble": (0.95, 0)}  # and paired errors
    judged = {name: Evaluation({"nll": Estimate(x, draws=x + error * luck)}) for name, (x, error) in losses.items()}
    advice = advise(findings.methods, judged, findings.profile, findings.resampling, "test")
    assert advice.one_pass.method == "vanilla+temperature"
    assert advice.any_cost.method != "vanilla"
