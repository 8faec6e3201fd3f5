"""A verdict that advises labelling so many images must be right about as often as it claims."""

import numpy as np
import pytest
from scipy.stats import beta

import surefoot
from surefoot.conformal.bounds import betting_bound, most_errors


def outputs(rng, rows, lead, mislabelled=0.0):
    labels = rng.integers(10, size=rows)
    logits = lead * (rng.normal(size=(rows, 10)) + lead * np.eye(10)[labels])
    return logits, (labels + (rng.random(rows) < mislabelled)) % 10


def promise(rng, rows, level, **world):
    run = surefoot.score(*outputs(rng, rows, **world), max_error=level, methods="vanilla+temperature")
    return run.findings.guard.promises[0]


def test_the_images_that_are_advised_are_usually_enough():
    rng, world = np.random.default_rng(0), {"lead": 2.5}
    advised = [each.needed for each in (promise(rng, 100, 0.03, **world) for _ in range(12)) if each.needed]
    assert len(advised) >= 10 and np.median(advised) < 3000
    assert np.mean([promise(rng, rows, 0.03, **world).kept for rows in advised]) >= 0.7


def test_no_number_of_images_is_said_to_be_enough_where_wrong_labels_exceed_the_level():
    rng = np.random.default_rng(0)
    found = [promise(rng, 400, 0.01, lead=3, mislabelled=0.03) for _ in range(8)]
    assert all(each.may_be_out_of_reach for each in found if each.needed)
    assert sum(each.needed is None for each in found) >= 6


def test_the_verdict_says_when_more_images_may_not_help():
    logits, _ = outputs(np.random.default_rng(0), 100, lead=4)
    labels = logits.argmax(1)
    labels[0] = (labels[0] + 1) % 10  # one error in a hundred leaves it open whether 1% can be reached
    run = surefoot.score(logits, labels, max_error=0.01, methods="vanilla+temperature")
    assert "That needs about" in run.verdict and "Even then it may fail" in run.verdict


@pytest.mark.parametrize("settings", [{}, {"guard.reserve": 0.5}])
def test_answers_that_round_to_certainty_are_judged_by_their_own_error(real_data, settings):
    folder = real_data("classifier-outputs.tar.xz") / "classifier-outputs" / "probabilities"
    saved = np.load(folder / "wideresnet-16-4-cifar-10.npz")
    given = saved["predictions"][:5000].round(2), saved["ground_truth"][:5000]  # 1.8% of the certain ones are wrong
    near, far = (surefoot.score(*given, max_error=level, settings=settings).verdict for level in (0.02, 0.01))
    assert "That needs about" in near and "No threshold seems" not in near
    assert "No threshold seems" in far


def test_the_images_that_are_advised_are_those_of_the_neediest_promise():
    logits, labels = outputs(np.random.default_rng(0), 200, lead=3.5)
    run = surefoot.score(logits, labels, max_error=0.02, max_miss={0: 0.01}, methods="vanilla+temperature")
    error, misses = (each.needed for each in run.findings.guard.promises)
    assert error < misses and f"Test the model on about {misses:,} labelled images" in run.verdict


@pytest.mark.parametrize("count", [40, 59, 300, 1000])
def test_the_most_errors_that_pass_agree_with_the_bounds(count):
    counts, risk = np.array([count], dtype=float), np.array([0.05])
    errors = np.arange(count // 10)
    assert most_errors(counts, 0.05, True, risk) == (beta.ppf(0.95, errors + 1, count - errors) <= 0.05).sum() - 1
    wrong = 0.5 * (np.arange(count)[:, None] < errors)
    passing = (betting_bound(wrong, np.ones_like(wrong)) <= 0.05).sum() - 1
    assert passing - 1 <= max(-1, *most_errors(counts, 0.05, False, risk, size=0.5)) <= passing
