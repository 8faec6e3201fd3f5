"""Metrics of one class against all the others, as a medical or inspection team reads them.

Each table of counts here is (blocks, 2, ...): the negatives, and then the positives. A stated prevalence reweights the
two sides. That changes the predictive values, precision, calibration and cost, but not sensitivity or specificity.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Layout, Metric, MetricInfo, Outcomes, Resampling
from surefoot.core.screening import Screening
from surefoot.metrics import curves
from surefoot.metrics.calibration import bin_of, calibration_error
from surefoot.metrics.class_ranking import ClassRanking, against_the_rest, areas_by_class
from surefoot.metrics.intervals import at_a_quantile, critical_value, in_unit_range, percentile, proportion, recentred
from surefoot.metrics.ranking import Ranked
from surefoot.metrics.registry import describe, reports
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound

LEVELS = (0.8, 0.9, 0.95, 0.99)  # the specificities at which sensitivity is read, and the reverse
POINT_FIGURES = ("sensitivity", "specificity", "ppv", "npv")
_RISK_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.04, *(step / 20 for step in range(1, 20)))
_BANDS = 512

describe(
    "classes", MetricInfo("cost", "cost an image", "lower", "decimal", "The mean cost of misses, alarms and referrals.")
)


class ScreeningMetric(Metric):
    """The base of accumulators that are told which class is positive. `ScreeningMetrics` makes them."""

    def __init__(self, layout: Layout, screening: Screening) -> None:
        super().__init__(layout)
        self.screening = screening


@reports(
    "classes",
    MetricInfo("sensitivity", "sensitivity", "higher", "percent", "The share of the positives that is not missed."),
    MetricInfo("specificity", "specificity", "higher", "percent", "The share of the negatives that raises no alarm."),
    MetricInfo("ppv", "PPV", "higher", "percent", "Positive predictive value: how often a “yes” is right."),
    MetricInfo("npv", "NPV", "higher", "percent", "Negative predictive value: how often a “no” is right."),
)
class ScreeningAnswers(ScreeningMetric):
    """Counts the negatives and the positives that are answered "no", referred, and answered "yes".

    Only a guard refers: its outcomes have the booleans `accepted` among their extras. A referred image is neither a
    miss nor a false alarm. The detail `screening_counts` is those (2, 3) counts, and `screening_shares` is (3, 2, 3):
    each count's share of its side, and the two ends of that share's interval.
    """

    needs: ClassVar[tuple[str, ...]] = ("truth",)

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None
        answers = 2 * (outcomes.predicted == self.screening.positive)
        if "accepted" in outcomes.extras:
            answers = answers.where(outcomes.extras["accepted"], 1)
        cells = answers + 3 * (outcomes.truth == self.screening.positive) + 6 * outcomes.blocks
        self.add("answers", (self.layout.blocks, 2, 3), cells, outcomes.weights)

    def compute(self, resampling: Resampling) -> Evaluation:
        table = self.total("answers")
        sides = _Sides(table.sum(2), resampling, self.screening.prevalence)
        metrics = sides.figures(no=table[..., 0], yes=table[..., 2])
        if costs := self.screening.costs:
            metrics["cost"] = sides.mean_cost(
                table, table.new_tensor([[0, costs.refer, costs.alarm], [costs.miss, costs.refer, 0]])
            )
        return Evaluation(metrics, {"screening_counts": table.sum(0), "screening_shares": sides.rates(table)})


@reports(
    "classes",
    MetricInfo(
        "positive_ece",
        "positive ECE",
        "lower",
        "percent",
        "How far the positive class's probability is from how often it is true.",
    ),
)
class ScreeningScores(ScreeningAnswers):
    """Adds the figures that rest on the positive class's probability: its two areas, and its calibration.

    The detail `positive_reliability` is laid out as `reliability` is.
    """

    needs = ("truth", "logits")
    metrics = (*ScreeningAnswers.metrics, *ClassRanking.metrics)

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None and outcomes.logits is not None
        super().update(outcomes)
        positive, weights = self.screening.positive, outcomes.weights
        self.keep(
            score=against_the_rest(outcomes.logits, positive),
            is_positive=outcomes.truth == positive,
            block=outcomes.blocks,
            counts=torch.ones_like(outcomes.correct) if weights is None else weights > 0,
        )

    def compute(self, resampling: Resampling) -> Evaluation:
        score, is_positive, block = self._rows()
        evaluation = super().compute(resampling)
        if not len(score):
            return evaluation
        areas = areas_by_class(score[:, None], is_positive[:, None], block, resampling, self.screening.prevalence)
        found = Evaluation({"class_auroc": areas.auroc, "class_aupr": areas.aupr})
        return evaluation | found | self._calibration(self._sides(resampling))

    def _rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each answer's log-odds of being positive, whether it is, and its block."""
        counts = self.column("counts")
        return self.column("score")[counts].double(), self.column("is_positive")[counts], self.column("block")[counts]

    def _sides(self, resampling: Resampling) -> "_Sides":
        return _Sides(self.total("answers").sum(2), resampling, self.screening.prevalence)

    def _table(self, cells: Tensor, width: int, values: Tensor | None = None) -> Tensor:
        """Count the answers, or sum their values, into a (blocks, 2, width) table."""
        _, is_positive, block = self._rows()
        sums = (cells + width * (is_positive + 2 * block)).bincount(values, 2 * width * self.layout.blocks)
        return sums.view(-1, 2, width).double()

    def _calibration(self, sides: "_Sides") -> Evaluation:
        probability = self._rows()[0].sigmoid()
        cells = bin_of(probability, self.layout.bins)
        counts, claimed = (self._table(cells, self.layout.bins, each) for each in (None, probability))
        weighted, claims = counts * sides.weights[:, None], (claimed * sides.weights[:, None]).sum(1)
        ece = calibration_error(weighted[:, 1] - claims, weighted.sum(1), claims, sides.resampling)
        bins = torch.stack([counts.sum((0, 1)), claims.sum(0) / weighted.sum((0, 1))])
        return Evaluation({"positive_ece": ece}, {"positive_reliability": torch.cat([bins, sides.precision(counts)])})


@reports(
    "classes",
    MetricInfo(
        "sensitivity_at_specificity",
        "sensitivity at 95% specificity",
        "higher",
        "percent",
        "The most positives that a threshold finds, if at most 5% of the negatives raise an alarm.",
    ),
    MetricInfo(
        "specificity_at_sensitivity",
        "specificity at 95% sensitivity",
        "higher",
        "percent",
        "The most negatives that a threshold clears, if at most 5% of the positives are missed.",
    ),
)
class ScreeningCurves(ScreeningScores):
    """Adds what other thresholds on the positive class's probability would give. Its details are:

    - `positive_curve`: the positives and the negatives that are flagged as the threshold falls.
    - `operating_points`: (2, levels, 13), first at each of the `LEVELS` of specificity and then of sensitivity. A row
      holds the threshold's log-odds, and then each of the `POINT_FIGURES` with the ends of its interval.
    - `net_benefit`: (4, thresholds), the decision curve of Vickers and Elkin (2006). A column holds a threshold on the
      probability, the net benefit of acting from there, and the ends of its interval.
    """

    def compute(self, resampling: Resampling) -> Evaluation:
        evaluation, sides = super().compute(resampling), self._sides(resampling)
        if not sides.counts.sum(0).all():
            return evaluation
        score, is_positive, block = self._rows()
        answers = torch.stack([score, is_positive.double(), torch.ones_like(score), block.double()])
        ranked = Ranked(answers, answers)
        positives, negatives = (each.double() for each in ranked.resampled(resampling, _BANDS))
        rows = []
        for side, other in enumerate((sensitivity_at, specificity_at)):
            by_level = zip(
                LEVELS, other(positives, negatives, torch.tensor(LEVELS, dtype=torch.float64)).T, strict=True
            )
            rows.append([self._point(ranked, draws, sides, side, level) for level, draws in by_level])
        points = torch.tensor(rows, dtype=torch.float64)
        at_95 = points[:, LEVELS.index(0.95)].tolist()
        metrics = {
            "sensitivity_at_specificity": Estimate(*at_95[0][1:4]),
            "specificity_at_sensitivity": Estimate(*at_95[1][4:7]),
        }
        details = {
            "positive_curve": curves.running_totals(*ranked.levels[1:]),
            "operating_points": points,
            "net_benefit": self._net_benefit(sides),
        }
        return evaluation | Evaluation(metrics, details)

    def _point(self, ranked: Ranked, draws: Tensor, sides: "_Sides", side: int, level: float) -> list[float]:
        """Make a row of `operating_points`, where this share of the negatives (side 0) or the positives is right.

        `draws` holds the share of the other side that is right there, under each bootstrap draw.
        """
        ranks, positives, negatives = ranked.levels
        other: Callable[[Tensor, Tensor, float], Tensor] = (sensitivity_at, specificity_at)[side]

        def at(lost: float) -> Tensor:
            return other(positives, negatives, 1 - lost) if lost >= 0 else torch.zeros(())

        # The threshold is itself uncertain, which widens the interval of the figure that is read there.
        read = in_unit_range(recentred(at(1 - level), draws), sides.resampling, sides.sample_sizes[1 - side])
        read = at_a_quantile(at, 1 - level, sides.sample_sizes[side], read)
        # Of the thresholds that reach the sensitivity, the highest has the fewest false alarms.
        needed = (level if side else read.value) * positives.sum() - 1e-9
        threshold = ranks[(positives.cumsum(0) < needed).sum()].item() if needed > 0 else math.inf
        no, yes = self._table((self._rows()[0] >= threshold).long(), 2).unbind(2)
        figures = sides.figures(no, yes) | {POINT_FIGURES[side]: read}
        return [threshold, *(end for each in figures.values() for end in (each.value, each.low, each.high))]

    def _net_benefit(self, sides: "_Sides") -> Tensor:
        thresholds = torch.tensor(_RISK_THRESHOLDS, dtype=torch.float64)
        passed = torch.searchsorted(thresholds.logit(), self._rows()[0], right=True)
        flagged = self._table(passed, len(thresholds) + 1).flip(2).cumsum(2).flip(2)[..., 1:]
        alarms, found = sides.resampled_shares(flagged).unbind(1)
        values = found - alarms * thresholds / (1 - thresholds)
        tail = NormalDist().cdf(-critical_value(sides.resampling))
        ends = values[1:].nanquantile(values.new_tensor([tail, 1 - tail]), dim=0) if len(values) > 1 else values[[0, 0]]
        return torch.cat([thresholds[None], values[:1], ends])


@dataclass(frozen=True)
class ScreeningMetrics:
    """Makes an accumulator for one positive class."""

    accumulator: type[ScreeningMetric]
    screening: Screening

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.accumulator.metrics

    def __call__(self, layout: Layout, /) -> Metric:
        return self.accumulator(layout, self.screening)


def sensitivity_at(positives: Tensor, negatives: Tensor, specificity: float | Tensor) -> Tensor:
    """The highest sensitivity of a threshold with at least this specificity. The levels are as in `curves`."""
    return specificity_at(negatives.flip(-1), positives.flip(-1), specificity)


def specificity_at(positives: Tensor, negatives: Tensor, sensitivity: float | Tensor) -> Tensor:
    """The highest specificity of a threshold with at least this sensitivity. The levels are as in `curves`."""
    return 1 - curves.false_positive_rate(positives, negatives, sensitivity)


def side_weights(counts: Tensor, prevalence: float | None) -> Tensor:
    """Return the weights of a negative and of a positive that turn their (2,) counts into a mix of this prevalence.

    The larger weight is 1, so that weighted counts never overstate the size of the sample.
    """
    if prevalence is None or not counts.all():
        return torch.ones_like(counts)
    weights = counts.new_tensor([1 - prevalence, prevalence]) / counts
    return weights / weights.max()


@dataclass(frozen=True)
class _Sides:
    """The (blocks, 2) counts of all the negatives and positives, of which its methods are given a part."""

    counts: Tensor
    resampling: Resampling
    prevalence: float | None

    @property
    def weights(self) -> Tensor:
        return side_weights(self.counts.sum(0), self.prevalence)

    @property
    def sample_sizes(self) -> Tensor:
        return effective_sample_size(self.counts, self.resampling)

    def rates(self, part: Tensor) -> Tensor:
        """Return (3, 2, ...): the part's share of each side, and the ends of its interval."""
        counts = self.counts.view(*self.counts.shape, *[1] * (part.dim() - 2)).expand_as(part)
        return proportion(part, counts, self.resampling)

    def precision(self, part: Tensor) -> Tensor:
        """Return (3, ...): the share of positives in the part, and the ends of its interval."""
        if self.prevalence is None:
            return proportion(part[:, 1], part.sum(1), self.resampling)
        # By Bayes' rule, from the ratio of the two rates. Their errors add in quadrature (Zou and Donner 2008).
        (false, true), (false_low, true_low), (false_high, true_high) = self.rates(part).log()
        low = true - false - (true - true_low).hypot(false_high - false)
        high = true - false + (true_high - true).hypot(false - false_low)
        # A rate of 0 has no logarithm. The ratio then lies between the ratios of the intervals' ends.
        low, high = low.where(low.isfinite(), true_low - false_high), high.where(high.isfinite(), true_high - false_low)
        return (torch.stack([true - false, low, high]) + math.log(self.prevalence / (1 - self.prevalence))).sigmoid()

    def figures(self, no: Tensor, yes: Tensor) -> dict[str, Estimate]:
        """Compute the `POINT_FIGURES`, from the (blocks, 2) counts of the two answers."""
        wrong = self.rates(no)[:, 1], self.rates(yes)[:, 0], self.precision(no)
        sensitivity, specificity, npv = (1 - each[[0, 2, 1]] for each in wrong)
        found = zip(POINT_FIGURES, (sensitivity, specificity, self.precision(yes), npv), strict=True)
        has_draws = len(self.resampling.weights) > 1
        return {name: Estimate(*each[: 3 if has_draws and each[0].isfinite() else 1].tolist()) for name, each in found}

    def resampled_shares(self, part: Tensor) -> Tensor:
        """Return (1 + draws, 2, width): a (blocks, 2, width) part as a share of all answers, under each draw."""
        weights = self.resampling.weights
        drawn, counts = (weights @ part.flatten(1)).view(len(weights), *part.shape[1:]), (weights @ self.counts)
        if self.prevalence is None:
            return drawn / counts.sum(1)[:, None, None]
        return drawn * (counts.new_tensor([1 - self.prevalence, self.prevalence]) / counts)[..., None]

    def mean_cost(self, table: Tensor, costs: Tensor) -> Estimate:
        """Estimate the mean cost of an answer, from (blocks, 2, answers) counts and their (2, answers) costs."""
        shares = self.resampled_shares(table)
        unseen = shares[0].sum(1) * zero_count_bound(self.sample_sizes) * costs.amax(1)
        return percentile((shares * costs).sum((1, 2)), self.resampling, Margin(0, unseen.norm().item()))
