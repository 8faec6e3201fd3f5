"""The gate: one score against both mistakes and unknowns, fitted with no example of an unknown.

P(right and familiar) = confidence × (1 − P(unfamiliar)). With nothing to tell familiarity by, it is the confidence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.calibration.temperature import best_temperature
from surefoot.core.predictions import FEWEST_OF_A_CLASS, FeatureSet, LabelledPredictions, Predictions
from surefoot.core.privacy import reveals_images
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.features import Tensors, unit
from surefoot.ood.nearest import FURTHEST_RANK, SAME_IMAGE, Nearest, Neighbours, WhitenedNearest, bank_rows
from surefoot.ood.probabilities import MaxSoftmax
from surefoot.ood.score import Score

# The log-odds of being unfamiliar, for an input as far from the bank as the median familiar one, and their rise with
# each standard deviation beyond it. Chosen on the validation data of the four studies (docs/unknowns.md).
TYPICAL, RISE = -3.75, 2.5
FEWEST_CLASSES = 8  # log-probabilities can stand in for features from so many classes on
LOWEST_LOG_PROBABILITY = -30  # lower ones count as this
_FEWEST_ROWS = 20
_MOST_ROWS, _ENOUGH_ROWS, _MOST_LOGITS = 2000, 500, 1 << 19  # limits on the sample that gives the familiar distances
_LEAST_TRUST = 0.2  # even a thin bank tells what is far from everything
_ENOUGH = 100  # a bank of fewer images is trusted less
_PARTS = 10  # the held-out images are split into so many, each measured against the class means of the others


class _Bank(NamedTuple):
    """The gate's stored vectors, and the result of searching them for a sample of held-out images."""

    tensors: Tensors
    familiarities: Tensor  # (rows, measures)
    neighbours: Tensor  # the label of each row's nearest entry
    size: int  # the number of images behind it


class Gate(Score):
    """The log-odds that an answer is both right and about a familiar input. It needs no example of an unknown.

    It multiplies the calibrated confidence by the chance that the input is familiar, which falls with the distance to
    the nearest image that it was fitted on. `fit` needs held-out logits and labels, and does best with their features.
    Without features, it compares log-probabilities if there are 8 classes or more, and is otherwise the confidence.

    Example:
        >>> import torch
        >>> from surefoot import ood
        >>> labels = torch.arange(200) % 2
        >>> features = torch.eye(8)[labels] + torch.randn(200, 8) / 20
        >>> gate = ood.Gate().fit(logits=4 * features[:, :2], labels=labels, features=features)
        >>> new = torch.tensor([[1.0, 0, 0, 0, 0, 0, 0, 0], [1.0, 0, 0, 0, 0, 0, 0, 3]])  # with the same logits
        >>> familiar, unknown = gate.score_samples(logits=4 * new[:, :2], features=new)
        >>> bool(familiar > 0 > unknown)
        True
    """

    # Its tensors are:
    # - the banks, and the `weights` and `offset` that turn familiarities into novelty;
    # - `temperature`, which calibrates the confidence;
    # - `familiar`, the novelty of held-out images, each measured without its own group;
    # - `ranks`, which says which neighbour counts (see `Nearest.search`);
    # - `judged`, a boolean for each class. An answer of any other class is given the typical novelty.

    name = "gate"
    needs = frozenset({"features", "training features"})
    is_slow = is_log_odds = needs_fit = True

    @property
    def needs_labels(self) -> bool:
        return True

    @property
    def reads_features(self) -> bool:
        return any(name.startswith("features/") for name in self.tensors)

    @property
    def only_divides_maps(self) -> bool:
        return not self.tensors

    @property
    def familiar_novelty(self) -> Tensor | None:
        return self.tensors.get("familiar")

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        references = held_out.familiar_features()
        alone = self.with_state({}, "confidence alone")
        # Only a classifier's rows come with member_logits here. Searching a bank for every pixel would be too slow.
        is_of_images = held_out.top_label is None and held_out.member_logits is not None
        if not (references or (is_of_images and held_out.logits.shape[1] >= FEWEST_CLASSES)):
            return alone
        if len(held_out) < _FEWEST_ROWS or len(held_out.blocks.unique()) < 2:
            return alone
        sample = familiar_sample(held_out)
        revealing = held_out.reveals_images
        revealing = revealing or (
            not references and reveals_images(_centred_log_probs(sample.logits), sample.downsampled)
        )
        bank = (_bank_of_class_means if revealing else _bank_of_images)(held_out, references, sample)
        trust = _trust(bank, sample)
        if (line := _novelty_line(bank.familiarities, RISE * trust)) is None:
            return alone
        tensors = {**bank.tensors, **line, "judged": _judged_classes(held_out, references)}
        tensors["familiar"] = _novelty(tensors, bank.familiarities, sample.logits)
        is_scaled = held_out.at_best_temperature
        temperature = 1.0 if is_scaled else best_temperature(held_out.logits, held_out.labels).temperature
        tensors["temperature"] = held_out.logits.new_tensor(temperature)
        source = f"{bank.size:,} {'training' if held_out.training else 'held-out'} images"
        summary = f"confidence, and {'features' if references else 'probabilities'} against "
        summary += f"the class means of {source}" if revealing else source
        return self.with_state(tensors, summary + (" (too few to count for much)" if trust < 0.5 else ""))

    def score(self, output: Predictions) -> Tensor:
        score = self.apply(replace(output, full_size=False)).score
        assert score is not None
        return score

    def apply(self, output: Predictions) -> Predictions:
        if (
            not self.tensors
        ):  # the score is the confidence; for full-size maps, it is computed later and only where needed
            return replace(output, score=None if output.full_size else MaxSoftmax().score(output), novelty=None)
        right = MaxSoftmax().score(Predictions(output.logits / self.tensors["temperature"]))
        familiarities, nearest = _search(self.tensors, output)
        novelty, fitted_on = _novelty(self.tensors, familiarities, output.logits), None
        if (ranks := self.tensors.get("ranks")) is not None:
            fitted_on = (nearest.cosine > SAME_IMAGE) & (ranks[1] > ranks[0])
        return replace(output, score=right_and_familiar(right, novelty), novelty=novelty, fitted_on=fitted_on)


def right_and_familiar(right: Tensor, novelty: Tensor) -> Tensor:
    """Join the log-odds of being right and those of being unfamiliar into the log-odds of being right and familiar."""
    # The odds against are those of wrong and familiar, right and unfamiliar, or wrong and unfamiliar.
    return -torch.stack([-right, novelty.expand_as(right), novelty - right]).logsumexp(0)


def familiar_sample(rows: LabelledPredictions) -> LabelledPredictions:
    """Return the held-out rows whose novelties a gate keeps as `familiar`, in that order."""
    return rows.sample(min(_MOST_ROWS, max(_ENOUGH_ROWS, _MOST_LOGITS // rows.logits.shape[1])))


def upper_deviation(novelties: Tensor) -> Tensor:
    """Return the standard deviation that the stranger half of some values shows. Near copies crowd the other half."""
    return (2 * (novelties - novelties.median()).relu().square().mean()).sqrt()


def _is_thin(rows: LabelledPredictions) -> bool:
    """Say whether the bank is thin: made of held-out images, most of which are of classes that have only a few."""
    return not rows.training and bool(rows.well_covered[rows.labels].float().mean() < 0.5)


def _bank_of_images(rows: LabelledPredictions, references: Sequence[FeatureSet], sample: LabelledPredictions) -> _Bank:
    tensors = {} if references else prefixed("profiles", {"bank": unit(_centred_log_probs(bank_rows(rows.logits)))})
    for number, reference in enumerate(references):
        # Whitening that is fitted on the held-out rows would make them look more familiar than new ones.
        for view in (Nearest, WhitenedNearest) if rows.training else (Nearest,):
            tensors |= prefixed(f"features/{number}/{view.name}", view().fitted(reference))
    labels = bank_rows((references[0] if references else rows).labels)
    # In a thin bank, a held-out image lacks the one or two neighbours of its own class that a new image finds. That
    # changes the distance to the nearest neighbour a great deal, and that to the tenth very little.
    rank = min(FURTHEST_RANK, max(1, len(labels) // 4)) - 1 if _is_thin(rows) else 0
    tensors["ranks"] = labels.new_tensor([rank, rank])
    barred = sample.blocks[:, None] == bank_rows(rows.blocks) if not rows.training else None
    familiarities, nearest = _search(tensors, sample, barred)
    # A perfect match shows that an image is in the bank only if different images hardly ever match so well.
    if (nearest.cosine > SAME_IMAGE).float().mean() < 0.01 and rank + 1 < len(labels):
        tensors["ranks"] = labels.new_tensor([rank, rank + 1])
    return _Bank(tensors, familiarities, labels[nearest.place], len(labels))


def _bank_of_class_means(
    rows: LabelledPredictions, references: Sequence[FeatureSet], sample: LabelledPredictions
) -> _Bank:
    """Build a bank of class means, for features from which an image could be recovered.

    Each entry must be the mean of many images, so rare classes share one.
    """
    vectors = {f"features/{number}/{Nearest.name}": each.features for number, each in enumerate(references)}
    units = {name: unit(each) for name, each in (vectors or {"profiles": _centred_log_probs(rows.logits)}).items()}
    labels = (references[0] if references else rows).labels
    enough = labels.bincount(minlength=rows.logits.shape[1]) >= FEWEST_OF_A_CLASS
    labels = labels.where((enough if rows.training else rows.well_covered)[labels], -1)
    shared = labels == -1
    usable = ~shared | (shared.sum() >= FEWEST_OF_A_CLASS) | shared.all()

    def means_of(kept: Tensor) -> tuple[Tensors, Tensor]:
        """Return the banks, and the label of each of their entries."""
        classes, places = labels[kept].unique(return_inverse=True)
        sums = {
            name: each.new_zeros(len(classes), each.shape[1]).index_add_(0, places, each[kept])
            for name, each in units.items()
        }
        return {f"{name}/bank": unit(each) for name, each in sums.items()}, classes

    familiarities, neighbours = sample.logits.new_zeros(len(sample), len(units)), torch.zeros_like(sample.labels)
    for part in (sample.blocks % _PARTS).unique():
        others = usable & (rows.blocks % _PARTS != part) if not rows.training else usable
        (tensors, classes), own = means_of(others if others.any() else usable), sample.blocks % _PARTS == part
        familiarities[own], nearest = _search(tensors, sample.select(own))
        neighbours[own] = classes[nearest.place]
    return _Bank(means_of(usable)[0], familiarities, neighbours, len(labels))


def _judged_classes(rows: LabelledPredictions, references: Sequence[FeatureSet]) -> Tensor:
    """Say for each class whether the bank can tell a new image of it from an unknown one.

    A class that the bank happens to lack is still known to the model. But a bank that lacks most classes shows that the
    user's images are of a few only, and then any other is unfamiliar. A thin bank does not go by class at all.
    """
    labels = (references[0] if references else rows).labels
    present = labels.bincount(minlength=rows.logits.shape[1]) > 0
    if present.float().mean() < 0.5 or _is_thin(rows):
        return torch.ones_like(present)
    return present if rows.training else rows.well_covered


def _search(tensors: Tensors, output: Predictions, barred: Tensor | None = None) -> tuple[Tensor, Neighbours]:
    """Search every bank of every network. Return the (rows, banks) familiarities, and the last search's neighbours."""
    groups, ranks = grouped({name: each for name, each in tensors.items() if "/" in name}), tensors.get("ranks")
    if "profiles" in groups:
        found = [Nearest.search(groups["profiles"], _centred_log_probs(output.logits), ranks, barred)]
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


def _centred_log_probs(logits: Tensor) -> Tensor:
    """Return what stands in for features where there are none. Guards store their bank as "profiles"."""
    log_probs = logits.log_softmax(1).clamp(min=LOWEST_LOG_PROBABILITY)
    return log_probs - log_probs.mean(1, keepdim=True)


def _trust(bank: _Bank, rows: LabelledPredictions) -> float:
    """Return the weight, up to 1, that distances to this bank deserve.

    A bank that covers the classes classifies about as well as the model does. Distances to a thinner one are noise.
    """
    by_bank, by_model = (int((each == rows.labels).sum()) for each in (bank.neighbours, rows.logits.argmax(1)))
    return max(min(by_bank / max(by_model, 1), 1) ** 2 * min(bank.size / _ENOUGH, 1), _LEAST_TRUST)


def _novelty_line(familiar: Tensor, rise: float) -> dict[str, Tensor] | None:
    """Fit the weights and offset that turn familiarities into novelty. Return None if the familiarities never vary."""
    weights = 1 / familiar.std(0).clamp(min=1e-3)
    joined = familiar @ weights
    median, deviation = joined.median(), upper_deviation(-joined)
    if not deviation > 1e-2:
        return None
    return {"weights": -weights * rise / deviation, "offset": TYPICAL + median * rise / deviation}
