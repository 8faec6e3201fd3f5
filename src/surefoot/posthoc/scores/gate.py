"""The gate: one score against both mistakes and unknowns, fitted with no example of an unknown.

P(right and familiar) = confidence × (1 − P(unfamiliar)). With nothing to tell familiarity by, it is the confidence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.core.pipeline import FEWEST_OF_A_CLASS, Output, Pipeline, Reference, Rows
from surefoot.core.storage import grouped, prefixed
from surefoot.posthoc.calibrators.temperature import best_temperature
from surefoot.posthoc.scores.features import Tensors, unit
from surefoot.posthoc.scores.nearest import FURTHEST_RANK, SAME_IMAGE, Nearest, Neighbours, WhitenedNearest, bank_rows
from surefoot.posthoc.scores.privacy import reveals_images
from surefoot.posthoc.scores.probabilities import MaxSoftmax
from surefoot.posthoc.scores.score import Score

# The log-odds of being unfamiliar, for an input as far from the bank as the median familiar one, and their rise with
# each standard deviation beyond it. Chosen on the validation data of the four studies (docs/unknowns.md).
TYPICAL, RISE = -3.75, 2.5
IN_BANK = "in_bank"  # among an output's extras: the image is one of those that the gate was fitted on
_FEWEST_ROWS, _FEWEST_CLASSES = 20, 8  # the latter for log-probabilities to stand in for features
_MOST_ROWS, _ENOUGH_ROWS, _MOST_LOGITS = 2000, 500, 1 << 19  # to learn the familiar distances from
_LEAST_TRUST = 0.2  # even a thin bank tells what is far from everything
_ENOUGH = 100  # images in the bank, for it to count in full
_PARTS = 10  # of the held-out images, each of which is measured against the class means of the others


class _Bank(NamedTuple):
    """The gate's stored vectors, and what a sample of held-out images finds in them as new images would."""

    tensors: Tensors
    familiarities: Tensor  # (rows, measures)
    neighbours: Tensor  # the label of each row's nearest entry
    size: int  # the number of images behind it


class Gate(Score):
    """Its tensors are the banks, the `weights` and `offset` that turn familiarities into novelty, and a `temperature`.

    `familiar` is the novelty of held-out images, each measured without its own group. `ranks` says which neighbour to
    go by (see `Nearest.search`). An answer whose class is not `judged` is given the typical novelty.
    """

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
        sample = rows.sample(min(_MOST_ROWS, max(_ENOUGH_ROWS, _MOST_LOGITS // rows.logits.shape[1])))
        revealing = any(each.reveals_images for each in references)
        revealing = revealing or (not references and reveals_images(_profiles(sample.logits), sample.thumbnails))
        bank = (_bank_of_class_means if revealing else _bank_of_images)(rows, references, sample)
        trust = _trust(bank, sample)
        if (line := _novelty_line(bank.familiarities, RISE * trust)) is None:
            return alone
        tensors = {**bank.tensors, **line, "judged": _judged_classes(rows, references)}
        tensors["familiar"] = _novelty(tensors, bank.familiarities, sample.logits)
        tensors["temperature"] = rows.logits.new_tensor(best_temperature(rows.logits, rows.labels).temperature)
        source = f"{bank.size:,} {'held-out' if _is_held_out(references) else 'training'} images"
        summary = f"confidence, and {'features' if references else 'probabilities'} against "
        summary += f"the class means of {source}" if revealing else source
        return cls(tensors, summary + (" (too few to count for much)" if trust < 0.5 else ""))

    def score(self, output: Output) -> Tensor:
        score = self.apply(replace(output, full_size=False)).score
        assert score is not None
        return score

    def apply(self, output: Output) -> Output:
        if not self.tensors:  # the confidence serves, and at full size most pixels' is never asked for
            return replace(output, score=None if output.full_size else MaxSoftmax({}).score(output), novelty=None)
        right = MaxSoftmax({}).score(Output(output.logits / self.tensors["temperature"]))
        familiarities, nearest = _measure(self.tensors, output)
        novelty, extras = _novelty(self.tensors, familiarities, output.logits), dict(output.extras)
        if (ranks := self.tensors.get("ranks")) is not None:
            extras[IN_BANK] = (nearest.cosine > SAME_IMAGE) & (ranks[1] > ranks[0])
        # The odds against are those of wrong and familiar, right and unfamiliar, or wrong and unfamiliar.
        score = -torch.stack([-right, novelty, novelty - right]).logsumexp(0)
        return replace(output, score=score, novelty=novelty, extras=extras)


def familiar_novelty(pipeline: Pipeline) -> Tensor:
    """The novelty that the pipeline's gate gives to new images of a familiar kind, on the CPU. Empty without a gate."""
    gates = (stage for stage in pipeline.stages if isinstance(stage, Gate) and stage.tensors)
    return next((gate.tensors["familiar"].cpu() for gate in gates), torch.zeros(0))


def _is_held_out(references: Sequence[Reference]) -> bool:
    """Whether the bank is made of the very rows that the gate is fitted on, rather than of training images."""
    return not references or references[0].held_out


def _is_thin(rows: Rows, references: Sequence[Reference]) -> bool:
    """Whether most of the bank's images are of classes that have only a few."""
    return _is_held_out(references) and bool(rows.well_covered[rows.labels].float().mean() < 0.5)


def _bank_of_images(rows: Rows, references: Sequence[Reference], sample: Rows) -> _Bank:
    tensors = {} if references else prefixed("profiles", {"bank": unit(_profiles(bank_rows(rows.logits)))})
    for number, reference in enumerate(references):
        # Whitening that is fitted on the held-out rows would make them look more familiar than new ones.
        for view in (Nearest,) if reference.held_out else (Nearest, WhitenedNearest):
            tensors |= prefixed(f"features/{number}/{view.name}", view.fitted(reference))
    labels = bank_rows((references[0] if references else rows).labels)
    # In a thin bank, a held-out image lacks the one or two neighbours of its own class that a new image finds. That
    # changes the distance to the nearest neighbour a great deal, and that to the tenth very little.
    rank = min(FURTHEST_RANK, max(1, len(labels) // 4)) - 1 if _is_thin(rows, references) else 0
    tensors["ranks"] = labels.new_tensor([rank, rank])
    barred = sample.blocks[:, None] == bank_rows(rows.blocks) if _is_held_out(references) else None
    familiarities, nearest = _measure(tensors, sample.output, barred)
    # A perfect match shows that an image is in the bank only if different images hardly ever match so well.
    if (nearest.cosine > SAME_IMAGE).float().mean() < 0.01 and rank + 1 < len(labels):
        tensors["ranks"] = labels.new_tensor([rank, rank + 1])
    return _Bank(tensors, familiarities, labels[nearest.place], len(labels))


def _bank_of_class_means(rows: Rows, references: Sequence[Reference], sample: Rows) -> _Bank:
    """For vectors that would give an image back. Each entry is the mean of many images, so rare classes share one."""
    vectors = {f"features/{number}/{Nearest.name}": each.features for number, each in enumerate(references)}
    units = {name: unit(each) for name, each in (vectors or {"profiles": _profiles(rows.logits)}).items()}
    labels = (references[0] if references else rows).labels
    enough = labels.bincount(minlength=rows.logits.shape[1]) >= FEWEST_OF_A_CLASS
    labels = labels.where((rows.well_covered if _is_held_out(references) else enough)[labels], -1)
    shared = labels == -1
    usable = ~shared | (shared.sum() >= FEWEST_OF_A_CLASS) | shared.all()

    def means_of(kept: Tensor) -> tuple[Tensors, Tensor]:
        """The banks, and the label of each of their entries."""
        classes, places = labels[kept].unique(return_inverse=True)
        sums = {
            name: each.new_zeros(len(classes), each.shape[1]).index_add_(0, places, each[kept])
            for name, each in units.items()
        }
        return {f"{name}/bank": unit(each) for name, each in sums.items()}, classes

    familiarities, neighbours = sample.logits.new_zeros(len(sample), len(units)), torch.zeros_like(sample.labels)
    for part in (sample.blocks % _PARTS).unique():
        others = usable & (rows.blocks % _PARTS != part) if _is_held_out(references) else usable
        (tensors, classes), own = means_of(others if others.any() else usable), sample.blocks % _PARTS == part
        familiarities[own], nearest = _measure(tensors, sample.select(own).output)
        neighbours[own] = classes[nearest.place]
    return _Bank(means_of(usable)[0], familiarities, neighbours, len(labels))


def _judged_classes(rows: Rows, references: Sequence[Reference]) -> Tensor:
    """For each class, whether the bank can tell a new image of it from an unknown one.

    A class that the bank happens to lack is no stranger to the model. But a bank that lacks most classes shows that the
    user's images are of a few only, and then any other is unfamiliar. A thin bank does not go by class at all.
    """
    labels = (references[0] if references else rows).labels
    present = labels.bincount(minlength=rows.logits.shape[1]) > 0
    if present.float().mean() < 0.5 or _is_thin(rows, references):
        return torch.ones_like(present)
    return rows.well_covered if _is_held_out(references) else present


def _measure(tensors: Tensors, output: Output, barred: Tensor | None = None) -> tuple[Tensor, Neighbours]:
    """(rows, measures) familiarities, for each view of each network; and all that the last search found."""
    groups, ranks = grouped({name: each for name, each in tensors.items() if "/" in name}), tensors.get("ranks")
    if "profiles" in groups:
        found = [Nearest.search(groups["profiles"], _profiles(output.logits), ranks, barred)]
    else:
        assert output.features is not None
        networks = grouped(groups["features"])
        found = [
            view.search(views[view.name], passes.mean(1), ranks, barred)
            for number, passes in enumerate(output.features.chunk(len(networks), 1))
            for view in (Nearest, WhitenedNearest)
            if view.name in (views := grouped(networks[str(number)]))
        ]
    return torch.stack([each.familiarity for each in found], 1), found[-1]


def _novelty(tensors: Tensors, familiarities: Tensor, logits: Tensor) -> Tensor:
    novelty = familiarities @ tensors["weights"] + tensors["offset"]
    return torch.where(tensors["judged"][logits.argmax(1)], novelty, TYPICAL) if "judged" in tensors else novelty


def _profiles(logits: Tensor) -> Tensor:
    """Centred log-probabilities: the classes that an image resembles, and those that it does not."""
    log_probs = logits.log_softmax(1).clamp(min=-30)
    return log_probs - log_probs.mean(1, keepdim=True)


def _trust(bank: _Bank, rows: Rows) -> float:
    """A bank that covers the classes classifies about as well as the model. Distances to a thinner one are noise."""
    by_bank, by_model = (int((each == rows.labels).sum()) for each in (bank.neighbours, rows.logits.argmax(1)))
    return max(min(by_bank / max(by_model, 1), 1) ** 2 * min(bank.size / _ENOUGH, 1), _LEAST_TRUST)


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
