"""Promises that all the held-out labels test: how much they answer, and that they stay valid."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from synthetic import logits_and_labels

import surefoot
from surefoot.conformal.promises import ScoredAnswers
from surefoot.conformal.ranked import certify_ranked

TRIALS = 1000
MOST_FAILURES = stats.binom.ppf(0.99, TRIALS, 0.05)
PLACES = (np.arange(1000) + 0.5) / 1000  # a population of answers, from the surest to the least sure

# The chance of an error at each place. The level is 5%, and the hard cases keep the error close to it.
CHANCES = {
    "just over the level everywhere": np.full(1000, 0.0501),
    "rising": 0.2 * PLACES**2,
    "crossing the level again and again": 0.05 + 0.05 * np.sin(60 * PLACES),
    "the surest are wrong": np.where(PLACES < 0.03, 0.9, 0.01),
    "a cliff at the main start": np.where(PLACES < 0.5, 0.048, 0.3),
}


def single(scores, wrong, weights=None):
    count = len(scores)
    pooled = None if weights is None else np.ones(count)
    weights = np.ones(count) if weights is None else weights
    return ScoredAnswers(scores, 1.0 * wrong, wrong, np.arange(count), weights, round(weights.sum()), True, pooled)


@pytest.mark.parametrize("steps", [1000, 7])  # of the score, which with few of them is full of ties
@pytest.mark.parametrize("shape", CHANCES)
def test_no_bound_is_untrue_in_over_5_per_cent(shape, steps):
    rng, chances, scores = np.random.default_rng(0), CHANCES[shape], -np.floor(PLACES * steps)
    drawn = rng.integers(1000, size=(TRIALS, 300))
    wrong = rng.random(drawn.shape) < chances[drawn]
    thresholds, bounds = np.array(
        [certify_ranked(single(*each), 0.05) for each in zip(scores[drawn], wrong, strict=True)]
    ).T
    accepted = scores >= thresholds[:, None]
    assert (accepted @ chances / accepted.sum(1) > bounds).sum() <= MOST_FAILURES


def test_59_flawless_answers_are_enough_for_5_per_cent_and_58_are_not():
    bounds = [certify_ranked(single(np.arange(count, dtype=float), np.zeros(count)), 0.05).bound for count in (58, 59)]
    assert bounds[0] > 0.05 == bounds[1]


def test_a_threshold_must_pass_both_with_and_without_copies():
    scores, first = np.arange(400.0), np.append(np.ones(300), np.zeros(100))
    assert certify_ranked(single(scores[:300], np.zeros(300)), 0.05).bound == 0.05
    one_sure_mistake_copied = single(scores.clip(max=299), scores >= 299, first)
    few_images_copied = single(scores % 30, np.zeros(400), 1.0 * (scores < 30))
    assert min(certify_ranked(each, 0.05).bound for each in (one_sure_mistake_copied, few_images_copied)) > 0.09


def test_the_wideresnet_answers_as_much_as_the_targets(real_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("promises")
    population = benchmark.Population(next(real_data("classifier-outputs.tar.xz").rglob("wideresnet*.npz")))
    for (count, level), target in benchmark.TARGETS.items():
        answered, untrue = benchmark.ours(population, count, level, TRIALS)
        assert answered >= target
        assert untrue <= 0.05


def test_score_deploys_the_threshold_of_the_uncalibrated_outputs():
    logits, labels = logits_and_labels(1000, classes=10, sharpness=3)
    results = surefoot.score(logits, labels, max_error=0.25)
    guard = results.findings.guard
    assert (guard.reserved, guard.promises[0].groups, guard.promises[0].kept) == (0, 1000, True)
    assert "temperature" in guard.method
    fresh, truth = logits_and_labels(20_000, classes=10, sharpness=3, seed=1)
    answers, own = results.guard(fresh), fresh.double().softmax(1).amax(1)
    assert own[answers.accepted].min() > own[~answers.accepted].max()  # neither the temperature nor the gate decides
    assert answers.confidence[answers.accepted].min() < answers.confidence[~answers.accepted].max()
    alone = surefoot.conformal.ErrorControl(0.25).fit(logits=logits, labels=labels).predict(logits=fresh)
    assert (alone != answers.accepted).float().mean() < 0.001
    real = {"answered": answers.accepted, "answered_error": (answers.label != truth)[answers.accepted]}
    for name, values in real.items():
        assert results.estimate(name, "guard").value == pytest.approx(values.double().mean().item(), abs=0.05)


def test_the_mistake_that_stopped_the_test_counts_against_the_guard():
    logits, labels = logits_and_labels(500, sharpness=2)
    results = surefoot.score(logits, labels, max_error=0.25)
    answers = results.guard(logits)
    accepted, wrong = int(answers.accepted.sum()), int((answers.accepted & (answers.label != labels)).sum())
    assert results.estimate("answered_error", "guard").value == pytest.approx((wrong + 1) / (accepted + 1))


def test_a_class_is_promised_on_all_its_images_and_its_misses_are_not_flattered():
    logits, labels = logits_and_labels(400, sharpness=3)
    results = surefoot.score(logits, labels, max_miss={1: 0.05}, settings={"guard.confidence": 0})
    (promise,) = results.findings.guard.promises
    assert (promise.kept, promise.groups) == (True, int((labels == 1).sum()))
    answers = results.guard(logits)
    assert not (answers.accepted & (answers.label != 1))[labels == 1].any()
    assert results.estimate("missed:1", "guard").value > 0  # the least likely one is missed without its own fold


@pytest.mark.parametrize(
    "options",
    [
        {"guard": "vanilla+vector"},
        {"guard": "vanilla+temperature+gate"},
        {"methods": "vanilla,vanilla+isotonic"},
        {"max_miss": {1: 0.3}},
        {"settings": {"guard.confidence": 0.6}},
        {"settings": {"guard.unfamiliar": 0.02}},
        {"ood": {"strangers": logits_and_labels(30, seed=1)[0]}},
    ],
)
def test_whatever_is_fitted_and_decides_keeps_a_reserve(options):
    guard = surefoot.score(*logits_and_labels(800), max_error=0.3, **options).findings.guard
    assert (guard.held_out, guard.reserved, guard.tested_on_all) == (200, 600, False)


@pytest.mark.parametrize("shape", [*CHANCES, "far over the level everywhere"])
def test_no_bound_is_untrue_in_over_5_per_cent_where_most_answers_share_the_highest_score(shape):
    chances = CHANCES.get(shape, np.full(1000, 0.3))
    rng, scores = np.random.default_rng(0), -np.ceil(100 * (PLACES - 0.8).clip(min=0))
    drawn = rng.integers(1000, size=(TRIALS, 300))
    wrong = rng.random(drawn.shape) < chances[drawn]
    thresholds, bounds = np.array(
        [certify_ranked(single(*each), 0.05) for each in zip(scores[drawn], wrong, strict=True)]
    ).T
    accepted = scores >= thresholds[:, None]
    assert (accepted @ chances / accepted.sum(1) > bounds).sum() <= MOST_FAILURES


def test_answers_that_were_rounded_to_certainty_are_tested_together():
    places = np.arange(3000)
    scores, wrong = -1.0 * (places >= 2300), np.where(places < 2300, places % 77 == 0, places % 3 == 0)
    assert stats.binom.cdf(wrong[:2300].sum(), 2300, 0.02) < 0.02
    assert certify_ranked(single(scores, wrong), 0.02, rounding=1e-5) == (pytest.approx(0, abs=1e-4), 0.02)


def test_a_weaker_bound_is_not_lost_where_every_start_falls_among_equal_scores():
    places = np.arange(3000)
    wrong = np.where(places < 1500, places % 25 == 0, places % 2 == 0)
    threshold, bound = certify_ranked(single(-1.0 * (places // 97), wrong), 0.02)
    assert threshold > -16 and 0.04 < bound < 0.08  # accepting them all would have a bound near 0.3
