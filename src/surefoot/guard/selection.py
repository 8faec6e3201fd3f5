"""Tests whether a set of images was chosen by a guard's own decisions, as its referred images are.

How many images the guard refers says nothing, since it may rightly refer all of a shifted set. But a shift moves images
smoothly past the guard's thresholds, which it knows nothing of. Choosing by the decision leaves a cliff: the images
crowd up to a threshold on one side, and are missing on the other. This is the idea of McCrary's (2008) density test.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR, NEVER
from surefoot.core.images import Batch
from surefoot.core.metric import Estimate
from surefoot.core.predictions import Predictions
from surefoot.core.task import Task
from surefoot.guard.answer_table import DRAWN
from surefoot.metrics.disparity import Array
from surefoot.tasks.deciders import Decider
from surefoot.tasks.image_decision import decide_images, judges_images, least_accepted

_LEVEL, _LEVEL_OF_THINNING = 5e-4, 1e-3  # of each of the few tests
# By how much the density may fall at a threshold, and at a place that was picked because the images end there.
_FALL, _FALL_ELSEWHERE = 3, 8
_FEWEST_NEAR, _MOST_NEAR = 10, 2000  # the numbers of images next to a threshold that are tried
_LUMP, _LUMP_SHARE = 0.01, 0.25  # so many of them this close together are ties, or a step of an isotonic calibrator
_RARE, _OF_OTHERS = 1e-6, 0.8  # a set is refused if it is so unlikely, even with only this share of the unqueued images
_OF_IMAGE = "image "  # starts the names of the thresholds on a whole image
_OTHERWISE = "otherwise"  # the name of a margin that only says whether the image is referred for another reason


class Cliff(NamedTuple):
    """The evidence that a set was chosen."""

    favoured: Literal["referred", "accepted"]
    near: int  # images next to the threshold on the favoured side
    beyond: int  # images as near to it on the other side

    def __str__(self) -> str:
        return (
            f"it was evidently chosen from the images that the guard {self.favoured}. {self.near:,} of its images lie "
            f"just on one side of a threshold, and {self.beyond:,} as near on the other. A shift in the data leaves no "
            "such gap."
        )


class Queued(NamedTuple):
    """The images of a guard's review queues. A random sample that holds some of them also holds others."""

    keys: Array = np.zeros(0, np.int64)  # their fingerprints
    others: Array = np.zeros(0)  # for each, its part of the accepted images that its queue left out

    def why_chosen(self, keys: Array) -> str:
        """Say so if the images that have these fingerprints were evidently taken from the queues."""
        if not len(self.keys):
            return ""
        keys = np.unique(keys)
        is_given = np.isin(self.keys, keys)
        queued, expected = int(is_given.sum()), _OF_OTHERS * float(self.others[is_given].sum())
        if expected <= 0 or _chance_of_at_most(len(keys) - queued, len(keys), 1 - queued / (expected + queued)) > _RARE:
            return ""
        return (
            f"{queued:,} of its {len(keys):,} images were in review queues, which hold all the referred images and "
            "only some of the accepted ones."
        )


def margins(task: Task, decider: Decider, output: Predictions, batch: Batch) -> dict[str, Tensor]:
    """Measure how far each image of a batch lies on the accepted side of each of a guard's thresholds.

    Args:
        task: The guard's task.
        decider: Its last stage.
        output: What that stage is given, with the images' summaries if it judges whole images.
        batch: The N images.

    Returns:
        By the threshold's name, (N,) margins on a scale of log-odds. An image with many answers has its lowest one's.
    """
    decider, batch = decider.on(output.logits.device), batch.on_device_of(output.logits)
    limits, sample = decider.tensors, task.sample_answers(output, batch, DRAWN)
    inputs = decider.read(sample.output)
    of_answers = {"confidence": _log_odds(inputs.confidence) - _log_odds(limits["confidence"])}
    of_answers |= {"novelty": limits["novelty"] - inputs.novelty}
    of_answers |= {} if decider.by_image else {"score": inputs.score - limits["score"]}
    for number, limit in enumerate(limits["class_score"]):
        scores = inputs.class_score[:, number]
        of_answers[f"class {number}"] = (limit - scores).where(scores < FAR, FAR)
    unlimited = inputs.confidence.new_full((len(batch),), FAR)
    found = {
        name: unlimited.scatter_reduce(0, sample.images, each.float().where(inputs.shown, FAR), "amin")
        for name, each in of_answers.items()
    }
    if (referred := task.image_outcomes(output, batch, decider).events.get("images_referred")) is not None:
        found[_OTHERWISE] = unlimited.where(~referred | (torch.stack(list(found.values())) < 0).any(0), -FAR)
    if (quality := task.image_quality) and judges_images(decider):
        expected = decide_images(quality, decider, output.per_image).expected
        found[f"{_OF_IMAGE}quality"] = _log_odds(expected) - _log_odds(least_accepted(decider))
        if output.per_image.novelty is not None:
            found[f"{_OF_IMAGE}novelty"] = limits["image_novelty"] - output.per_image.novelty
    return found


def _log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.double().logit().clamp(-FAR, FAR).float()


def usually_referred(estimate: Callable[[str], Estimate]) -> float:
    """Return the share of images that a guard referred in its run, given a lookup of its figures there."""
    accepted, referred, answered = map(estimate, ("images_answered", "images_referred", "answered"))
    return referred.value if referred.defined else 1 - (accepted if accepted.defined else answered).value


def find_cliff(margins: Mapping[str, Array], groups: Array, usual: float) -> Cliff | None:
    """Look for a cliff at each threshold, among the images that no other threshold refers.

    Args:
        margins: What `margins` gave, for a whole set.
        groups: Each image's group. Only one image of each is counted.
        usual: The share of images that the guard referred in its own run.
    """
    one_each = np.unique(groups, return_index=True)[1]
    of_images = [each[one_each] for name, each in margins.items() if name.startswith(_OF_IMAGE)]
    of_answers = [each[one_each] for name, each in margins.items() if not name.startswith(_OF_IMAGE)]
    for family in filter(None, (of_images, of_answers)):
        refers = np.stack(family) < 0
        # A threshold may lie near the least possible confidence, which is a cliff too. So few must be referred as well.
        refers_few = family is (of_images or of_answers) and refers.any(0).mean() < usual / 3
        for own, is_referred in zip(family, refers, strict=True):
            values = own[(refers.sum(0) == is_referred) & (abs(own) < NEVER)]
            referred, accepted = np.sort(-values[values < 0]), np.sort(values[values >= 0])
            if counts := max(_cliffs(referred, accepted), default=None):
                return Cliff("referred", *counts)
            if refers_few and (counts := max(_cliffs(accepted, referred), default=None)):
                return Cliff("accepted", *counts)
            # A reviewer who starts with the worst, and stops halfway, leaves a cliff short of the threshold.
            from_surest = referred[1:] - referred[:1]
            if not len(accepted) and (counts := max(_cliffs(from_surest, accepted, _FALL_ELSEWHERE), default=None)):
                return Cliff("referred", *counts)
    return None


def _cliffs(full: Array, sparse: Array, fall: float = _FALL) -> Iterator[tuple[int, int]]:
    """Yield the counts of images near a threshold on its two sides, wherever the second is too small for chance.

    Both arguments are ascending distances from the threshold. A density that falls towards the threshold is taken to go
    on falling, and may be divided by `fall` besides, or by somewhat less if the other side is empty.
    """
    near = _FEWEST_NEAR
    while near <= min(len(full) / 2, _MOST_NEAR):
        width = full[near]
        inner, beyond = int(np.searchsorted(full, width / 2)), int(np.searchsorted(sparse, width))
        if _chance_of_at_most(inner, near, 0.5) < _LEVEL_OF_THINNING:
            return  # the images thin out before they reach the threshold
        ratio = min(1, inner / max(1, near - inner)) ** 2 / (fall if len(sparse) else fall * 2 / 3)
        # Lumps make cliffs of their own, so then nothing at all may lie on the other side.
        is_lumpy = _largest_lump(full[:near], min(_LUMP, width / 50)) > max(4, _LUMP_SHARE * near)
        if not (is_lumpy and len(sparse)) and _chance_of_at_most(beyond, near + beyond, ratio / (1 + ratio)) < _LEVEL:
            yield near, beyond
        near = round(near * 1.4)


def _largest_lump(values: Array, width: float) -> int:
    return int((np.searchsorted(values, values + width, side="right") - np.arange(len(values))).max())


def _chance_of_at_most(count: int, trials: int, chance: float) -> float:
    """The binomial distribution function."""
    from scipy.special import bdtr

    return float(bdtr(count, trials, chance))
