"""Calibrators and scores for a model whose every output is a sigmoid of its own: a label, or a region of an image."""

from dataclasses import replace
from typing import Any, Self

import torch

from surefoot.calibration.affine import Platt, Vector
from surefoot.calibration.auto import Auto
from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.per_label import PerLabel
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.row_sample import most_rows
from surefoot.core.seeds import reseed


class EachLabel(Estimator):
    """Applies a calibrator or a score for classes to each label, as the two classes (absent, present).

    One fit serves all the labels.
    """

    PREFIX = "each label's "  # of its name in a stored guard

    def __init__(self, base: Estimator) -> None:
        self.base, self.name = base, self.PREFIX + base.name
        self.needs, self.plugin_kind = base.needs, base.plugin_kind

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.base.get_params()

    @property
    def divisor(self) -> float:
        return self.base.with_state(self.tensors).divisor

    def unfitted(self) -> Self:
        return type(self)(self.base)

    def fitted_to(self, held_out: LabelledPredictions) -> Estimator:
        labels = held_out.logits.shape[1]
        if len(held_out) > (most := max(1, most_rows(2) // labels)):
            held_out = held_out.sample(most)
        assert held_out.multi_hot is not None
        seeds = held_out.seeds[:, None] + torch.arange(labels, device=held_out.seeds.device)
        rows = LabelledPredictions(
            **dict[str, Any](self._as_pairs(held_out).columns),
            labels=held_out.multi_hot.flatten().long(),
            blocks=held_out.blocks.repeat_interleave(labels),
            seeds=reseed(seeds.flatten(), "labels"),
        )
        fitted = self.base.fitted_to(rows)
        return type(self)(fitted.unfitted()).with_state(fitted.tensors, fitted.summary, fitted.warning)

    def apply(self, output: Predictions) -> Predictions:
        if self.base.only_divides:  # dividing a pair of logits divides their log-odds
            return replace(self.base.with_state(self.tensors).apply(output), score=None)
        pairs = self._as_pairs(output)
        changed = self.base.with_state(self.tensors).apply(pairs)
        logits = log_odds_of_pair(changed.logits).view_as(output.logits)
        return replace(output, logits=logits, score=None if changed.score is None else changed.score.view_as(logits))

    def check_unchanged(self) -> None:
        self.base.with_state(self.tensors).check_unchanged()

    def _as_pairs(self, output: Predictions) -> Predictions:
        """Turn (rows, labels, *spatial) log-odds into (rows × labels, 2, *spatial) logits, and the members likewise."""
        members = output.member_logits if "members" in self.needs else None
        if members is not None:
            members = pair_of_logits(members.transpose(1, 2).flatten(0, 1)).transpose(1, 2)
        return Predictions(pair_of_logits(output.logits.flatten(0, 1)), member_logits=members)


def for_sigmoids(estimator: Estimator) -> Estimator:
    """Return the estimator that serves independent sigmoids under this one's name, or raise Inapplicable."""
    if type(estimator) in (Platt, Vector, Auto):
        return PerLabel()
    mixes_classes = isinstance(estimator, Calibrator) and getattr(estimator, "mixes_classes", False)
    if estimator.needs <= {"members"} and not mixes_classes:
        return EachLabel(estimator)
    raise Inapplicable("it needs classes that exclude each other, and this is a multi-label model")
