"""Faults that other tools have had, each with the value that is right."""

import math

import pytest
import torch
from synthetic import logits_and_labels

import surefoot
from surefoot.core.metric import Layout, Outcomes
from surefoot.metrics.calibration import Calibration
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.ood import separation
from surefoot.metrics.ranking import ExactRanking
from surefoot.predictors.mixture import entropy, mix


def scored(bins=15, **batch):
    scorer = surefoot.Scorer(bins=bins)
    scorer.update(**batch)
    return scorer.compute()


def test_a_row_at_a_time_gives_the_same_as_all_at_once():
    logits, labels = logits_and_labels(60)
    logits[:5] = logits[:5].softmax(1)  # logits that happen to look like probabilities
    scorer = surefoot.Scorer()
    for row, label in zip(logits, labels, strict=True):
        scorer.update(logits=row[None], labels=label[None])
    assert scorer.compute() == pytest.approx(scored(logits=logits, labels=labels), abs=1e-6)


def test_probabilities_keep_their_confidence():
    assert scored(probs=[[0.9, 0.1]], labels=[0])["confidence"] == pytest.approx(0.9)


@pytest.mark.parametrize("gap", [20.0, 200.0])
def test_saturation_keeps_the_ranking(gap):
    logits = torch.tensor([[gap + step, 0] for step in range(4)])
    assert scored(logits=logits, labels=[1, 1, 0, 0])["auroc"] == 1


def test_a_confidence_of_one_joins_the_last_bin():
    assert scored(10, probs=[[0.92, 0.08], [1.0, 0.0]], labels=[0, 1])["ece"] == pytest.approx(0.46)


@pytest.mark.parametrize("edge", [0.6, 0.7, 0.8, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bins_are_closed_on_the_right(edge, dtype):
    probs = torch.tensor([[edge, 1 - edge], [edge - 0.05, 1.05 - edge]], dtype=dtype)
    assert scored(10, probs=probs, labels=[0, 1])["ece"] == pytest.approx(edge - 0.525, abs=1e-6)


def test_half_precision_is_counted_exactly():
    probs = torch.tensor([0.75, 0.25], dtype=torch.float16).repeat(5000, 1)
    assert scored(probs=probs, labels=(torch.arange(5000) >= 3750).long())["ece"] == pytest.approx(0, abs=1e-7)


def test_counts_stay_exact_past_two_to_the_24():
    metric_set = MetricSet([Calibration], Layout(classes=2, blocks=1))
    for count in [1 << 20] * 16 + [1] * 101:
        ones, zeros = torch.ones(count), torch.zeros(count, dtype=torch.int64)
        metric_set.update([Outcomes(ones, ones, ones.bool(), zeros, zeros, zeros)])
    assert metric_set.compute(resample(1, 1)).details["reliability"][0].sum() == 16_777_317


def test_the_class_count_comes_from_the_outputs():
    metrics = scored(probs=[[0.7, 0.2, 0.1], [0.9, 0.05, 0.05]], labels=[0, 0])
    assert metrics["ece"] == pytest.approx(0.2)
    assert metrics["brier_per_class"] == pytest.approx(metrics["brier"] / 3)
    assert math.isnan(metrics["auroc"])


def test_zero_log_zero():
    assert entropy(torch.tensor([[0.5, 0.5, 0]]).log()).item() == pytest.approx(0.693147)
    opposed = torch.tensor([[[1.0, 0]], [[0, 1.0]]]).log()
    assert mix([opposed]).mutual_information.item() == pytest.approx(0.693147)
    agreeing = logits_and_labels()[0].expand(7, -1, -1)
    assert 0 <= mix([agreeing]).mutual_information.min() <= mix([agreeing]).mutual_information.max() < 1e-5


@pytest.mark.parametrize("position", [0, 7, 19])
def test_equal_scores_give_the_base_rate(position):
    labels = (torch.arange(20) != position).long()
    assert scored(probs=[[0.8, 0.2]] * 20, labels=labels)["aupr"] == pytest.approx(0.05)


def separated(familiar, unfamiliar):
    sides = []
    for novelty in (familiar, unfamiliar):
        rank, blocks = -torch.tensor(novelty, dtype=torch.float32), torch.arange(len(novelty))
        metric_set = MetricSet([ExactRanking], Layout(classes=2, blocks=len(novelty)))
        metric_set.update([Outcomes(rank.sigmoid(), rank, rank > 0, blocks, blocks, blocks)])
        sides += [metric_set.compute(resample(len(novelty), len(novelty))), resample(len(novelty), len(novelty))]
    return {name: estimate.value for name, estimate in separation(*sides).metrics.items()}


def test_familiar_inputs_are_the_positives():
    metrics = separated(range(1, 21), [10.5] * 4 + [30] * 16)
    assert (metrics["ood_fpr95"], metrics["ood_auroc"]) == pytest.approx((0.2, 0.9))
    metrics = separated([1, 2, 3], [2.5])
    assert (metrics["ood_aupr_out"], metrics["ood_aupr_in"]) == pytest.approx((0.5, 0.916667), abs=1e-6)
