"""The gate: one score against both mistakes and unknowns, fitted with no example of an unknown.

P(right and familiar) = confidence × (1 − P(unfamiliar)). With nothing to tell familiarity by, it is the confidence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from surefoot.core.pipeline import Output, Reference, Rows
from surefoot.core.storage import grouped, prefixed
from surefoot.posthoc.calibrators.temperature import best_temperature
from surefoot.posthoc.scores.features import Tensors, unit
from surefoot.posthoc.scores.nearest import Nearest, WhitenedNearest, bank_rows
from surefoot.posthoc.scores.probabilities import MaxSoftmax
from surefoot.posthoc.scores.score import Score

# The log-odds of being unfamiliar, for an input as far from the bank as the median familiar one, and their rise with
# each standard deviation beyond it. Chosen on the validation data of the four studies (docs/unknowns.md).
TYPICAL, RISE = -3.75, 2.5
_FEWEST_ROWS, _FEWEST_CLASSES = 20, 8  # the latter for log-probabilities to stand in for features
_MOST_ROWS, _ENOUGH_ROWS, _MOST_LOGITS = 2000, 500, 1 << 19  # to learn the familiar distances from
_LEAST_TRUST = 0.2  # even a thin bank tells what is far from everything
_ENOUGH = 100  # images in the bank, for it to count in full


class Gate(Score):
    name = "gate"
    reads_features = True

    @classmethod
    def fit(cls, rows: Rows, references: Sequence[Reference] = ()) -> Self:
        alone = cls({}, "confidence alone")
        # Only whole images keep their members' logits unasked. A bank for every pixel would cost too much.
        has_profiles = rows.claimed is None and rows.member_logits is not None
        if not (references or (has_profiles and rows.logits.shape[1] >= _FEWEST_CLASSES)):
            return alone
        if len(rows) < _FEWEST_ROWS or len(rows.blocks.unique()) < 2:
            return alone
        tensors = _banks(rows, references)
        labels = bank_rows((references[0] if references else rows).labels)
        held_out = not references or references[0].held_out
        judged = rows.sample(min(_MOST_ROWS, max(_ENOUGH_ROWS, _MOST_LOGITS // rows.logits.shape[1])))
        barred = judged.blocks[:, None] == bank_rows(rows.blocks) if held_out else None
        familiarities, neighbours = _measure(tensors, judged.output, barred)
        trust = _trust(labels, neighbours, judged)
        if (line := _novelty_line(familiarities, RISE * trust)) is None:
            return alone
        temperature = rows.logits.new_tensor(best_temperature(rows.logits, rows.labels).temperature)
        bank = f"{len(labels):,} {'held-out' if held_out else 'training'} images"
        summary = f"confidence, and {'features' if references else 'probabilities'} against {bank}"
        summary += " (too few to count for much)" if trust < 0.5 else ""
        return cls({**tensors, **line, "temperature": temperature}, summary)

    def score(self, output: Output) -> Tensor:
        return self._score_and_novelty(output)[0]

    def apply(self, output: Output) -> Output:
        if output.full_size and not self.tensors:  # the confidence serves, and most pixels' is never asked for
            return replace(output, score=None, novelty=None)
        score, novelty = self._score_and_novelty(output)
        return replace(output, score=score, novelty=novelty)

    def _score_and_novelty(self, output: Output) -> tuple[Tensor, Tensor | None]:
        if not self.tensors:
            return MaxSoftmax({}).score(output), None
        right = MaxSoftmax({}).score(Output(output.logits / self.tensors["temperature"]))
        novelty = _measure(self.tensors, output)[0] @ self.tensors["weights"] + self.tensors["offset"]
        # The odds against are those of wrong and familiar, right and unfamiliar, or wrong and unfamiliar.
        return -torch.stack([-right, novelty, novelty - right]).logsumexp(0), novelty


def _banks(rows: Rows, references: Sequence[Reference]) -> dict[str, Tensor]:
    if not references:
        return prefixed("profiles", {"bank": unit(_profiles(bank_rows(rows.logits)))})
    tensors: dict[str, Tensor] = {}
    for number, reference in enumerate(references):
        # Whitening that is fitted on the held-out rows would make them look more familiar than new ones.
        for view in (Nearest,) if reference.held_out else (Nearest, WhitenedNearest):
            tensors |= prefixed(f"features/{number}/{view.name}", view.fitted(reference))
    return tensors


def _measure(tensors: Tensors, output: Output, barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(rows, measures) familiarities, for each view of each network; and each row's nearest image in the last."""
    groups = grouped(tensors)
    if "profiles" in groups:
        found = [Nearest.search(groups["profiles"], _profiles(output.logits), barred)]
    else:
        assert output.features is not None
        networks = grouped(groups["features"])
        found = [
            view.search(views[view.name], passes.mean(1), barred)
            for number, passes in enumerate(output.features.chunk(len(networks), 1))
            for view in (Nearest, WhitenedNearest)
            if view.name in (views := grouped(networks[str(number)]))
        ]
    return torch.stack([familiarity for familiarity, _ in found], 1), found[-1][1]


def _profiles(logits: Tensor) -> Tensor:
    """Centred log-probabilities: the classes that an image resembles, and those that it does not."""
    log_probs = logits.log_softmax(1).clamp(min=-30)
    return log_probs - log_probs.mean(1, keepdim=True)


def _trust(labels: Tensor, neighbours: Tensor, rows: Rows) -> float:
    """A bank that covers the classes classifies about as well as the model. Distances to a thinner one are noise."""
    by_bank, by_model = (int((each == rows.labels).sum()) for each in (labels[neighbours], rows.logits.argmax(1)))
    return max(min(by_bank / max(by_model, 1), 1) ** 2 * min(len(labels) / _ENOUGH, 1), _LEAST_TRUST)


def _novelty_line(familiar: Tensor, rise: float) -> dict[str, Tensor] | None:
    """From familiar rows' measures, their weights and offset; None if nothing varies.

    The scale is that of the less familiar half, since near copies crowd the other.
    """
    weights = 1 / familiar.std(0).clamp(min=1e-3)
    joined = familiar @ weights
    median = joined.median()
    spread = (2 * (median - joined).relu().square().mean()).sqrt()
    if not spread > 1e-2:
        return None
    return {"weights": -weights * rise / spread, "offset": TYPICAL + median * rise / spread}
