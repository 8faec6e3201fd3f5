"""Each guarantee in 1,000 seeded simulations, on populations whose true rates are known in closed form."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from surefoot.conformal.bounds import betting_bound, binomial_bound, fewest_flawless
from surefoot.conformal.promises import ErrorPlan, Positives, ScoredAnswers, bound_misses, control_misses
from surefoot.conformal.quantiles import CONFORMITIES, FAR, conformal_threshold

TRIALS = 1000
MOST_FAILURES = stats.binom.ppf(0.99, TRIALS, 0.05)


def test_clopper_pearson_is_scipys_and_needs_the_known_counts():
    for wrong, total in [(0, 10), (3, 200), (50, 60), (7, 7)]:
        expected = stats.binomtest(wrong, total, alternative="less").proportion_ci(0.95).high
        assert binomial_bound(wrong, total) == pytest.approx(expected)
    assert binomial_bound(0, 0) == 1
    assert (fewest_flawless(0.02, single=True), fewest_flawless(0.02, single=True, risk=0.05 / 20)) == (149, 297)
    enough = fewest_flawless(0.05, single=False)
    assert betting_bound(np.zeros(enough), np.ones(enough)) <= 0.05


def test_the_conformal_rank():
    assert [conformal_threshold(np.arange(count, 0, -1), 0.1) for count in (19, 99, 8, 0)] == [
        18,
        90,
        math.inf,
        math.inf,
    ]


def answered(rng, count, floor, slope):
    """Scores are uniform, and an answer is wrong with the chance floor + slope (1 - score)."""
    scores = rng.random(count)
    doubt = floor + slope * (1 - scores)
    return ScoredAnswers(
        scores, rng.random(count) < doubt, doubt / 2, np.arange(count), np.ones(count), count, single=True
    )


@pytest.mark.parametrize(
    ("count", "floor", "slope", "kept"), [(300, 0, 0.1, 0), (3000, 0, 0.06, 0.8), (1000, 0.0201, 0, 0)]
)
def test_the_error_promise_and_its_fallback_fail_in_at_most_5_per_cent(count, floor, slope, kept):
    rng = np.random.default_rng(0)
    plans = [ErrorPlan(answered(rng, count, floor, slope), 0.02) for _ in range(20)]
    thresholds, bounds = np.array([plans[n % 20].certify(answered(rng, count, floor, slope)) for n in range(TRIALS)]).T
    true_errors = floor + slope * (1 - thresholds.clip(0)) / 2
    assert (true_errors > bounds).sum() <= MOST_FAILURES
    assert (bounds == 0.02).mean() >= kept
    assert bounds.max() < 0.3


def test_groups_that_fail_together_fool_clopper_pearson_but_not_the_betting_bound():
    wrong = (np.random.default_rng(0).random((60, TRIALS)) < 0.05).astype(float)  # all of a group's 100 answers alike
    assert (binomial_bound(100 * wrong.sum(0), 6000) < 0.05).sum() > 300
    bounds = betting_bound(wrong, np.ones_like(wrong))
    assert (bounds < 0.05).sum() <= MOST_FAILURES
    assert np.median(bounds) < 0.2


def test_the_miss_promise_holds_at_2_per_cent_prevalence():
    rng = np.random.default_rng(0)
    counts = rng.binomial(3200, 0.02, TRIALS)  # on both sides of the 59 that it takes
    reserves = (Positives(rng.random(count), np.arange(count), np.ones(count), single=True) for count in counts)
    misses, bounds = np.array([bound_misses(each, 0.05, aimed=0.05) for each in reserves]).T  # notice is uniform
    assert (misses > bounds).sum() <= MOST_FAILURES
    assert ((bounds == 0.05) | (counts < 59)).all()
    assert misses[counts >= 59].mean() > 0.01


@pytest.mark.parametrize(("images", "level"), [(60, 0.1), (4, 0.3)])
def test_risk_control_meets_its_level_where_images_differ(images, level):
    rng, groups = np.random.default_rng(0), np.arange(images).repeat(20)

    def reserve():
        notice = rng.normal(size=images)[groups] + rng.normal(size=len(groups))
        return Positives(notice, groups, np.full(len(groups), 1 / 20), single=False)

    thresholds, bounds = np.array([control_misses(reserve(), 0.1, aimed=0) for _ in range(TRIALS)]).T
    misses = stats.norm.cdf(thresholds, scale=math.sqrt(2))
    assert bounds == pytest.approx(level)
    assert level - 1 / (images + 1) - 0.01 < misses.mean() <= level + 3 * stats.sem(misses)


def test_objects_that_no_box_finds_raise_what_can_be_promised():
    notice = np.append(np.arange(80.0), np.full(20, -FAR))
    reserved = Positives(notice, np.arange(100), np.ones(100), single=False)
    assert control_misses(reserved, 0.05, aimed=0, floor=0.2) == pytest.approx((4, 0.25), abs=1e-3)
    assert control_misses(reserved, 0.25, aimed=0, floor=0.2) == pytest.approx((4, 0.25), abs=1e-3)


@pytest.mark.parametrize("lost", [0.03, 0.08, 0.1, 0.13])
def test_a_miss_level_near_the_floor_is_kept_or_not_promised(lost):
    rng, level, groups = np.random.default_rng(0), 0.1, np.arange(100).repeat(3)

    def held_out():
        notice = np.where(rng.random(len(groups)) < lost, -FAR, rng.random(len(groups)))
        return Positives(notice, groups, np.full(len(groups), 1 / 3), single=False)

    reserves = ((held_out(), held_out()) for _ in range(200))
    found = [control_misses(each, level, 0, floor=each.joined(rest).bound(-FAR / 2)) for each, rest in reserves]
    thresholds, bounds = np.array(found).T
    misses = lost + (1 - lost) * thresholds
    assert (misses - bounds).mean() <= 0
    assert (bounds == level).mean() > 0.9 if lost == 0.03 else (bounds == level).mean() < 0.05
    assert misses[bounds == level].sum() <= level * (bounds == level).sum()


def test_the_error_promise_holds_for_pooled_answers_where_a_few_large_groups_are_hard():
    rng = np.random.default_rng(0)

    def patients(count=800):
        sizes = np.where(rng.random(count) < 0.1, 30, 2)
        groups = np.arange(count).repeat(sizes)
        scores, size = rng.random(len(groups)), sizes[groups]
        wrong = rng.random(len(groups)) < (size == 30) * 0.3 * (1 - scores)
        return ScoredAnswers(scores, wrong, (1 - scores) / 10, groups, 1 / size, count, False, np.ones(len(groups)))

    plan = ErrorPlan(patients(), 0.08)
    thresholds, bounds = np.array([plan.certify(patients()) for _ in range(40)]).T
    # When all are accepted, 9.4% of the answers are wrong, and 1.5% of the mean patient's.
    pooled_errors = 3 / 4.8 * 0.3 * (1 - thresholds.clip(0)) / 2
    assert (pooled_errors > bounds).sum() <= 2
    assert (bounds == 0.08).mean() > 0.5


@pytest.mark.parametrize("kind", CONFORMITIES)
def test_sets_meet_their_level_on_a_miscalibrated_model(kind):
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 20)
    truth = torch.multinomial(logits.softmax(1), 1)
    scores = -CONFORMITIES[kind]((3 * logits).softmax(1)).gather(1, truth)[:, 0].numpy()
    drawn = np.random.default_rng(0).choice(scores, (TRIALS, 99))
    covered = np.searchsorted(np.sort(scores), [conformal_threshold(each, 0.1) for each in drawn], "right") / len(
        scores
    )
    assert covered.mean() == pytest.approx(0.9, abs=3 * stats.sem(covered))


def test_aps_sums_the_probabilities_that_are_no_higher():
    assert CONFORMITIES["aps"](torch.tensor([[0.2, 0.7, 0.1]]))[0].tolist() == pytest.approx([0.3, 1, 0.1])
