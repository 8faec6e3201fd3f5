"""Intervals hold the truth where mistakes are rare, images few or groups uneven, and stay narrow on ordinary data."""

import numpy as np
import pytest
import torch
from metrics.populations import measure

import surefoot
from surefoot.core.metric import Estimate
from surefoot.metrics.intervals import proportion, resample
from surefoot.metrics.paired import difference


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("99% right", 300),
        ("99.9% right, overconfident", 100),
        ("always sure, 3% wrong", 50),
        ("uneven groups", 30),
        ("masks, 10% fail", 10),
        ("boxes, 99% found", 10),
    ],
)
def test_every_figure_is_covered(case, count):
    """So few trials show only gross misses in one figure, so the mean over the figures is checked too."""
    shares, _ = measure(case, count, trials=40, draws=200)
    assert min(shares.values()) >= 0.85, shares
    assert np.mean(list(shares.values())) >= 0.95


@pytest.mark.parametrize("count", [3, 20, 50, 150, 1000])
def test_a_share_is_covered_whatever_its_true_value(count):
    """Exactly, by summing the binomial chances of the counts whose interval holds it."""
    hits = (torch.arange(count)[:, None] < torch.arange(count + 1)).double()
    _, low, high = proportion(hits, torch.ones_like(hits), resample(count, count, draws=0))
    truths = torch.linspace(-7, 7, 281, dtype=torch.float64).sigmoid()[:, None]
    chances = torch.distributions.Binomial(count, truths).log_prob(hits.sum(0)).exp()
    assert (chances * ((low <= truths) & (truths <= high))).sum(1).min() >= 0.93


@pytest.mark.parametrize("groups", [30, 60, 200])
@pytest.mark.parametrize("errors", [(0.01, 0.15), (0.0005, 0.005)])
def test_a_pooled_share_is_covered_where_a_tenth_of_the_groups_hold_most_answers(groups, errors):
    rng, trials = np.random.default_rng(0), 2000
    large = rng.random((groups, trials)) < 0.1
    totals = rng.poisson(np.where(large, 60, 2))
    rates = np.where(large, errors[1], errors[0]) * rng.gamma(2, 0.5, large.shape)
    counts = (torch.from_numpy(each).double() for each in (rng.binomial(totals, rates.clip(max=1)), totals))
    _, low, high = proportion(*counts, resample(groups, groups, draws=0))
    truth = (6 * errors[1] + 1.8 * errors[0]) / 7.8
    assert ((low <= truth) & (truth <= high)).double().mean() >= 0.93


def test_a_flawless_sample_is_not_called_perfectly_calibrated():
    labels = np.arange(50) % 2
    results = surefoot.score(20.0 * np.eye(2)[labels], labels, methods="vanilla")
    assert results["ece"] < 1e-6
    assert results.estimate("ece").high == pytest.approx(1 - 0.025 ** (1 / 50), abs=0.002)
    assert results.estimate("nll").high > 0.03 * 20  # what a model with 3% of such mistakes would score


def test_a_large_ordinary_sample_keeps_its_textbook_intervals():
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(0, 4, (5000, 10)))
    labels = (logits + torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(1)
    results = surefoot.score(logits, labels, methods="vanilla")
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    for name, values in (("nll", losses), ("accuracy", (logits.argmax(1) == labels).double())):
        found = results.estimate(name)
        assert found.high - found.low == pytest.approx(2 * 1.96 * values.std().item() / 5000**0.5, rel=0.2)


def test_a_paired_difference_is_covered_and_sharper_than_either_figure():
    rng, resampling, held = np.random.default_rng(0), resample(200, 200, draws=300), []
    for _ in range(300):
        losses = rng.exponential(size=200) + rng.normal([[0.02], [0]], 0.1, (2, 200))
        means = torch.from_numpy(losses) @ resampling.weights.T / 200
        found = difference(*(Estimate(each[0].item(), draws=each[1:]) for each in means), resampling)
        held.append(found.low <= 0.02 <= found.high)
        assert found.high - found.low < 0.06
    assert np.mean(held) >= 0.93
