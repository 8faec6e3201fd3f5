"""Abstention against counting by hand, threshold by threshold."""

import numpy as np
import pytest
import torch

import surefoot
from surefoot.core.metric import Layout, Outcomes
from surefoot.metrics.abstention import Terms, counts_at, on_mix, on_pure_set
from surefoot.metrics.intervals import resample
from surefoot.metrics.ranking import ExactRanking, HistogramRanking

BLOCKS = 50
DRAWS, OTHER_DRAWS = resample(BLOCKS, BLOCKS, 0, 200), resample(BLOCKS, BLOCKS, 1, 200)


def ranked(rank, correct, score=None, kind=ExactRanking):
    metric, rank = kind(Layout(2, BLOCKS)), torch.tensor(rank)
    positions, score = torch.arange(len(rank)), None if score is None else torch.tensor(score)
    metric.update(
        Outcomes(rank.sigmoid(), rank, torch.tensor(correct), positions, positions, positions % BLOCKS, score=score)
    )
    return metric.compute(DRAWS)


def sample(seed, count=300, strangers=120, decimals=1):
    random = np.random.default_rng(seed)
    rank = random.normal(2, 2, count).round(decimals)
    return rank, random.random(count) < 1 / (1 + np.exp(-rank)), random.normal(1, 2, strangers).round(decimals)


def measured(rank, correct, unknown, terms, kind=ExactRanking):
    clean = ranked(rank, correct, kind=kind)
    clean |= on_pure_set(clean, DRAWS, terms)
    outside = ranked(unknown, np.zeros(len(unknown), bool), kind=kind)
    return clean, on_mix(clean, DRAWS, outside, OTHER_DRAWS, terms)


def by_hand(rank, correct, weights, cut):
    certain = rank >= cut
    return [weights[(certain == sure) & (correct == true)].sum() for sure in (True, False) for true in (True, False)]


@pytest.mark.parametrize(("seed", "terms"), [(0, Terms()), (1, Terms(0.6, 0.5, 0.1)), (2, Terms(0.99, 0.01, 0))])
def test_every_figure_matches_counting_by_hand(seed, terms):
    rank, correct, unknown = sample(seed)
    pure, mix = measured(rank, correct, unknown, terms)
    share, cut = terms.ood_share, np.log(terms.threshold / (1 - terms.threshold))
    weights = np.r_[np.full(300, (1 - share) / 300), np.full(120, share / 120)] * 300 / (1 - share)
    sets = (rank, correct, np.ones(300)), (np.r_[rank, unknown], np.r_[correct, np.zeros(120, bool)], weights)
    curves = []
    for found, answers, details in zip((pure, mix), sets, (None, mix.details), strict=True):
        total, counts = answers[2].sum(), by_hand(*answers, cut)
        rar, rer = np.array([by_hand(*answers, each)[:2] for each in [np.inf, *np.unique(answers[0])[::-1]]]).T / total
        expected = dict(zip(("ct", "cf", "ut", "uf"), counts, strict=True))
        expected |= {"rar": counts[0] / total, "rer": counts[1] / total}
        later = counts_at(torch.tensor([terms.threshold]), pure.details, details)
        assert {name: value.item() for name, value in later.items()} == pytest.approx(expected)
        expected["rar_at_rer"] = rar[rer <= terms.max_rer + 1e-12].max()
        assert {name: found.metrics[name].value for name in expected} == pytest.approx(expected)
        assert all(each.low <= each.value <= each.high for each in found.metrics.values())
        curves.append((rar, rer))
    assert mix.metrics["ct"] == pure.metrics["ct"]
    (rar, rer), mixed = curves
    area = np.trapezoid([*rar, rar[-1]], [*rer, mixed[1][-1]]) - np.trapezoid(*mixed)
    assert mix.metrics["corridor"].value == pytest.approx(area)
    assert pure.metrics["flagged_wrong"].value == pytest.approx((rank[~correct] < cut).mean())
    assert mix.metrics["flagged_ood"].value == pytest.approx((unknown < cut).mean())
    pairs = np.sign(rank[~correct, None] - unknown)
    assert mix.metrics["wrong_ood_auroc"].value == pytest.approx((pairs.mean() + 1) / 2)


def test_histograms_agree_with_exact_ranks():
    answers = sample(3, 3000, 1000, decimals=6)
    for exact, binned in zip(
        *(measured(*answers, Terms(), kind) for kind in (ExactRanking, HistogramRanking)), strict=True
    ):
        for name in exact.metrics.keys() & {"rar", "rer", "rar_at_rer", "corridor"}:
            assert binned.metrics[name].value == pytest.approx(exact.metrics[name].value, abs=2e-3)
            assert binned.metrics[name].high == pytest.approx(exact.metrics[name].high, abs=0.02)


def test_a_score_is_cut_where_it_accepts_as_many_as_confidence_does():
    rank, correct, _ = sample(4)
    score = np.random.default_rng(0).normal(-50, 10, 300)
    found = on_pure_set(ranked(rank, correct, score), DRAWS, Terms(), is_log_odds=False)
    kept = np.argsort(-score)[: (rank >= np.log(9)).sum()]
    assert (found.metrics["ct"].value, found.metrics["cf"].value) == (correct[kept].sum(), (~correct[kept]).sum())
    ends = counts_at(torch.tensor([0.0, 1.0]), found.details)
    assert (ends["ct"] + ends["cf"]).tolist() == [300, 0]
    assert on_pure_set(ranked(rank, correct, score), DRAWS, Terms()).metrics["ct"].value == 0


def test_intervals_on_the_mix_cover_the_truth():
    truth = measured(*sample(99, 100_000, 100_000, 2), Terms())[1].metrics
    runs = [measured(*sample(seed, 500, 200, 2), Terms())[1].metrics for seed in range(40)]
    for name in ("rar", "rer", "rar_at_rer", "corridor"):
        assert sum(run[name].low <= truth[name].value <= run[name].high for run in runs) >= 35


def test_a_confidence_equal_to_the_threshold_is_certain_and_no_errors_is_no_promise():
    results = surefoot.score(
        np.array([[0.9, 0.1]] * 30 + [[0.8, 0.2]] * 10), [0] * 35 + [1] * 5, methods="vanilla", kind="probabilities"
    )
    assert [results[name] for name in ("ct", "cf", "ut", "uf")] == [30, 0, 5, 5]
    assert results.estimate("rer").high > 0.05
