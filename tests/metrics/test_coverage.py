"""Simulations: a 95% interval should hold the truth about 95 times in 100."""

import pytest
import torch

from surefoot.core.metric import Layout, Outcomes
from surefoot.metrics.calibration import Calibration
from surefoot.metrics.intervals import resample
from surefoot.metrics.means import Means
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.ood import separation
from surefoot.metrics.paired import measurably_higher
from surefoot.metrics.ranking import ExactRanking

TRIALS = 200
LOWEST = 0.91  # 2.6 standard errors below 0.95


def simulated(seed, count=1000, gap=0.0, copies=1, blocks=100, draws=300, lean=0.0):
    """Answers that are right `gap` less often than they claim, each repeated `copies` times within its group."""
    generator = torch.Generator().manual_seed(seed)
    confidence = (1 - 0.6 * torch.rand(count, generator=generator) ** (3 - lean)).clamp(max=0.9999)
    correct = torch.rand(count, generator=generator) < confidence - gap
    confidence, correct, groups = (each.repeat(copies) for each in (confidence, correct, torch.arange(count)))
    losses = {"brier": (confidence - correct.float()).square()}
    blocks = min(blocks, count)
    metric_set = MetricSet([Means, Calibration, ExactRanking], Layout(classes=2, blocks=blocks))
    metric_set.update(
        [Outcomes(confidence, confidence.logit(), correct, groups, groups, groups % blocks, losses=losses)]
    )
    resampling = resample(blocks, count, draws=draws)
    return metric_set.compute(resampling), resampling


def coverage(evaluations, truth):
    held = {
        name: [each.metrics[name].low <= value <= each.metrics[name].high for each in evaluations]
        for name, value in truth.items()
    }
    return {name: sum(hits) / len(hits) for name, hits in held.items()}


def population(**options):
    return simulated(-1, count=400_000, draws=0, **options)


@pytest.mark.parametrize("gap", [0, 0.01, 0.05])
def test_calibration_errors(gap):
    evaluations = [simulated(seed, gap=gap)[0] for seed in range(TRIALS)]
    assert min(coverage(evaluations, dict.fromkeys(["ece", "adaptive_ece", "mce"], gap)).values()) >= LOWEST


def test_what_a_calibrated_model_would_score():
    evaluations = [simulated(seed, draws=0)[0] for seed in range(TRIALS)]
    mean = sum(each.metrics["ece"].value for each in evaluations) / TRIALS
    assert evaluations[0].details["ece_if_calibrated"] == pytest.approx(mean, rel=0.1)


@pytest.mark.parametrize(("count", "copies"), [(1000, 1), (300, 10)])
def test_means_and_areas_also_where_images_come_in_groups(count, copies):
    names = ["accuracy", "confidence", "brier", "auroc", "aupr", "aurc", "augrc"]
    truth = population()[0].metrics
    evaluations = [simulated(seed, count, copies=copies)[0] for seed in range(TRIALS)]
    shares = coverage(evaluations, {name: truth[name].value for name in names})
    assert LOWEST <= min(shares.values()) <= max(shares.values()) <= 0.99


def test_out_of_distribution_areas():
    truth = separation(*population(), *simulated(-2, 400_000, draws=0, lean=2)).metrics
    evaluations = [separation(*simulated(seed, 500), *simulated(seed + TRIALS, 500, lean=2)) for seed in range(TRIALS)]
    assert min(coverage(evaluations, {name: each.value for name, each in truth.items()}).values()) >= LOWEST


def test_a_flawless_small_set_is_not_called_certain():
    accuracy = simulated(0, count=40, gap=-1)[0].metrics["accuracy"]
    assert (accuracy.value, accuracy.high) == (1, 1)
    assert accuracy.low == pytest.approx(0.91, abs=0.01)


def test_equally_good_methods_are_rarely_told_apart():
    alarms = 0
    for trial in range(100):
        runs = [simulated(5 * trial + method, 300) for method in range(5)]
        alarms += measurably_higher([run.metrics["brier"] for run, _ in runs], runs[0][1]).any().item()
    assert alarms <= 10
    (good, resampling), (bad, _) = simulated(0), simulated(0, gap=0.1)
    assert measurably_higher([good.metrics["brier"], bad.metrics["brier"]], resampling).tolist() == [[0, 0], [1, 0]]
