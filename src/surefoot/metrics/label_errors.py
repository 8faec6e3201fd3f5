"""Finding the labels that are probably wrong, from a model's confidence on images that it never trained on.

A model's own mistakes grow rare as its confidence rises, but wrong labels occur at any confidence. So the chance that
an answer agrees with its label is fitted as

    (1 − noise) × p + noise × (1 − p) / rivals,    where p = sigmoid(slope × log-odds + offset)

and `rivals` is the number of other classes. That estimates the share of wrong labels and recalibrates the model in one
step. Bayes' rule then gives each disagreement its probability of being the label's fault, which is higher where the
model thought the label less likely than its other rivals.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.metric import Evaluation, Metric, Outcomes, Resampling, condensed
from surefoot.metrics.by_image import evenly_sampled
from surefoot.metrics.disparity import Array

_NOISE_LEVELS = np.geomspace(1e-4, 0.45, 128)
_PRIOR = 1, 50  # as if so many labels had been seen to be wrong and right
_BANDS, _STEPS, _RIDGE = 64, 25, 1e-2
_SUREST = 60.0  # log-odds beyond this are all alike
_PROFILE_DROP = 1.92  # in log-likelihood, which bounds a 95% interval
_LEAST_PROBABILITY, _LEAST_AREA, _MOST_LISTED = 0.01, 0.02, 10_000
_DEPTH = 10  # the list has at most so many rows for each label that is expected to be wrong


class NoiseFit(NamedTuple):
    """The fitted share of wrong labels with its 95% interval, and the model's recalibration."""

    noise: float
    low: float
    high: float
    slope: float
    offset: float


@dataclass(frozen=True)
class JudgedAnswers:
    """Answers beside their labels. Each tensor is (answers,)."""

    rank: Tensor  # the log-odds of the confidence
    correct: Tensor
    label_share: Tensor  # the log of the label's share of the probability that the answer left to other classes
    rivals: float  # the number of other classes; infinite where a label can only be missing

    def fit(self, independent: int) -> NoiseFit:
        """Maximise the likelihood at each level of noise. `independent` is the most that the answers count as."""
        ranks = self.rank.numpy().clip(-_SUREST, _SUREST)
        order, bands = ranks.argsort(), np.arange(len(ranks)) * _BANDS // len(ranks)
        bands = bands[np.searchsorted(ranks[order], ranks[order])]  # equal ranks stay together
        counts, right, summed = (np.bincount(bands, each) for each in (None, self.correct.numpy()[order], ranks[order]))
        centres, scale = summed / counts.clip(min=1), min(1.0, independent / len(ranks))
        likelihood, weights = _profile(centres, counts * scale, right * scale, self.rivals)
        best = (likelihood + _PRIOR[0] * np.log(_NOISE_LEVELS) + _PRIOR[1] * np.log1p(-_NOISE_LEVELS)).argmax()
        plausible = [_NOISE_LEVELS[best], *_NOISE_LEVELS[likelihood >= likelihood.max() - _PROFILE_DROP]]
        low = 0.0 if min(plausible) == _NOISE_LEVELS[0] else min(plausible)
        return NoiseFit(*map(float, (_NOISE_LEVELS[best], low, max(plausible), *weights[best])))

    def log_odds_of_wrong_label(self, fit: NoiseFit) -> Tensor:
        """Return, for each answer that disagrees with its label, the log-odds that the label is at fault."""
        wrong, slope = ~self.correct, max(fit.slope, 0.05)  # a model that guesses is still ranked by its confidence
        sure = slope * self.rank[wrong].double().clamp(-_SUREST, _SUREST) + fit.offset
        by_label = fit.noise * (1 - (-sure).sigmoid() / self.rivals)
        by_model = (1 - fit.noise) * (-sure).sigmoid()
        expected = (by_label / (by_label + by_model)).sum()
        scores = -functional.logsigmoid(-sure) - slope * self.label_share[wrong].clamp(-2 * _SUREST, 0)
        # The scores are log-odds but for a constant, which is set so that the probabilities add up as the fit says.
        low, high = -400.0, 100.0
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (middle, high) if (scores + middle).sigmoid().sum() < expected else (low, middle)
        return scores + low


def _profile(ranks: Array, counts: Array, right: Array, rivals: float) -> tuple[Array, Array]:
    """Fit (slope, offset) at every level of noise by Fisher scoring, and return the log-likelihoods with them."""
    spread = max(1.0, float(np.sqrt(counts @ ranks**2 / counts.sum())))
    inputs = np.stack([ranks / spread, np.ones_like(ranks)], 1)
    products = (inputs[:, :, None] * inputs[:, None]).reshape(-1, 4)
    floor = _NOISE_LEVELS[:, None] / rivals
    span = 1 - _NOISE_LEVELS[:, None] - floor
    weights = np.zeros((len(_NOISE_LEVELS), 2))
    for _ in range(_STEPS):
        sure = 1 / (1 + np.exp(-(weights @ inputs.T).clip(-_SUREST, _SUREST)))
        agree, gradient = floor + span * sure, span * sure * (1 - sure)
        leverage = gradient / (agree * (1 - agree))
        score = (leverage * (right - counts * agree)) @ inputs - _RIDGE * weights
        information = ((leverage * gradient * counts) @ products).reshape(-1, 2, 2) + _RIDGE * np.eye(2)
        step = np.linalg.solve(information, score[..., None])[..., 0]
        if (step * score).sum(1).max() < 1e-3:  # about twice what the step would add to the log-likelihood
            break
        weights += step / (np.linalg.norm(step, axis=1, keepdims=True) / 2).clip(min=1)
    return np.log(agree) @ right + np.log1p(-agree) @ (counts - right), weights / [spread, 1]


class LabelErrors(Metric):
    """Keeps the answers, or a sample of each image's pixels, and lists the labels that may be wrong.

    The detail `label_errors` has rows of (the image's position, its label or -1 if nothing is labelled there, the
    answer, the probability that the label is wrong), worst first. `label_error_areas` takes its place for pixels: a row
    is an image's commonest such pair of classes, with the share of the image that it covers. `label_noise` is the
    estimated share of wrong labels with its interval.
    """

    def update(self, outcomes: Outcomes) -> None:
        rank = outcomes.rank
        columns = {
            "position": outcomes.positions,
            "label": outcomes.predicted.new_full((1,), -1).expand(len(rank))
            if outcomes.truth is None
            else outcomes.truth,
            "answer": outcomes.predicted,
            "rank": rank,
            "correct": outcomes.correct,
            "weight": rank.new_ones(1).expand(len(rank)) if outcomes.weights is None else outcomes.weights,
        }
        if "nll" in outcomes.losses:
            columns["nll"] = outcomes.losses["nll"]
        if len(condensed(outcomes.positions)) < len(rank):  # the pixels of one image
            columns = {name: evenly_sampled(column) for name, column in columns.items()}
            columns["stands_for"] = columns["weight"] * (len(rank) / len(columns["rank"]))
        self.keep(**columns)

    def compute(self, resampling: Resampling) -> Evaluation:
        counted = self.column("weight") > 0
        kept = {name: self.column(name)[counted] for name in self.kept}
        if kept["correct"].all():
            return Evaluation()
        rank, wrong = kept["rank"].double(), ~kept["correct"]
        share = -kept["nll"] - functional.logsigmoid(-rank) if "nll" in kept else torch.zeros_like(rank)
        rivals = math.inf if kept["label"].max() < 0 else max(1, self.layout.classes - 1)
        answers = JudgedAnswers(rank, ~wrong, share.nan_to_num(0), rivals)
        fit = answers.fit(resampling.groups)
        odds = answers.log_odds_of_wrong_label(fit)
        rows = torch.column_stack([*(kept[name][wrong] for name in ("position", "label", "answer")), odds.sigmoid()])
        details = {"label_noise": torch.tensor(fit[:3])}
        if "stands_for" in kept:
            areas = kept["stands_for"] / kept["position"].bincount(kept["stands_for"])[kept["position"]]
            details["label_error_areas"] = _largest_areas(rows[odds > 0, :3], areas[wrong][odds > 0])
        else:
            rows, most = rows[odds.argsort(descending=True, stable=True)], _DEPTH * math.ceil(rows[:, 3].sum())
            details["label_errors"] = rows[rows[:, 3] >= _LEAST_PROBABILITY][: min(most, _MOST_LISTED)]
        return Evaluation(details=details)


def _largest_areas(pixels: Tensor, areas: Tensor) -> Tensor:
    """Sum the areas of (position, label, answer) rows, and return each image's largest sum, the largest first."""
    cells, places = np.unique(pixels.numpy(), axis=0, return_inverse=True)
    rows = np.column_stack([cells, np.bincount(places.ravel(), areas.numpy(), len(cells))])
    rows = rows[np.argsort(-rows[:, 3], kind="stable")]
    rows = rows[np.sort(np.unique(rows[:, 0], return_index=True)[1])]
    return torch.from_numpy(rows[rows[:, 3] >= _LEAST_AREA][:_MOST_LISTED])
