"""What a guard's pipeline makes of a set of images, in a few numbers an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.columns import join_on_host
from surefoot.core.devices import sent
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline
from surefoot.core.sample import Sample
from surefoot.data.splits import group_ranks
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.engine.fitting.batch_outputs import BatchOutputs
from surefoot.posthoc.deciding.conformal import CONFORMITIES
from surefoot.posthoc.deciding.decider import Decider, Reading
from surefoot.posthoc.deciding.promises import Answered, Sought

DRAWN = 2048  # pixels an image, at most
_MOST_DRAWN = 1 << 19  # in all


@dataclass(frozen=True)
class Readings:
    """Flat rows, on the CPU."""

    reading: Reading
    truth: Tensor
    conformity: Tensor  # of the true class
    positions: Tensor  # of each row's image
    stands_for: Tensor  # how many of its image's answers each row represents
    feed: Feed
    groups: Tensor  # of each of the feed's images

    def without(self, fold: int) -> Self:
        return self.select(self.feed.folds[self.positions] != fold)

    def select(self, keep: Tensor) -> Self:
        reading = Reading(**{name: each[keep] for name, each in vars(self.reading).items() if each is not None})
        columns = {name: getattr(self, name)[keep] for name in ("truth", "conformity", "positions", "stands_for")}
        return replace(self, reading=reading, **columns)

    def weighed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group, counted from 0, and its weight: groups count equally, as do the images of a group."""
        images, image, rows = np.unique(self.positions.numpy(), return_inverse=True, return_counts=True)
        _, group, sizes = np.unique(self.groups.numpy()[images], return_inverse=True, return_counts=True)
        return group[image], 1 / (rows * sizes[group])[image]

    def single(self, decider: Decider) -> bool:
        return not decider.dense and self.feed.groups == len(self.feed)

    def answered(self, decider: Decider) -> Answered:
        shown = self.select(self.reading.shown)
        reading, (groups, weights) = shown.reading, shown.weighed()
        kept = decider.accepts(reading).numpy()
        columns = reading.score, reading.label != shown.truth, 1 - reading.confidence
        scores, wrong, doubt = (column.double().numpy()[kept] for column in columns)
        single = self.single(decider)
        pooled = None if single else shown.stands_for.double().numpy()[kept]
        return Answered(scores, wrong, doubt, groups[kept], weights[kept], round(weights.sum()), single, pooled)

    def sought(self, decider: Decider, watch: int) -> Sought:
        notice = decider.notice(self.reading)[:, watch].double().numpy()
        _, image, rows = np.unique(self.positions.numpy(), return_inverse=True, return_counts=True)
        pooled = None if self.feed.groups == len(self.feed) else 1 / rows[image]
        return Sought(notice, *self.weighed(), self.single(decider), pooled)


@dataclass(frozen=True)
class SetReadings:
    answers: Readings
    watched: tuple[Readings, ...]  # for each watch, the things of its classes
    images: Mapping[str, Tensor]  # each image's `fold` and the task's `statistics` of it; empty if the task has none

    def without(self, fold: int) -> "SetReadings":
        images = {name: column[self.images["fold"] != fold] for name, column in self.images.items()}
        return SetReadings(self.answers.without(fold), tuple(each.without(fold) for each in self.watched), images)


@torch.inference_mode()
def read_set(
    context: RunContext, feed: Feed, methods: Sequence[Sequence[Pipeline]], decider: Decider, title: str
) -> list[SetReadings]:
    """One for each of the methods, which have a pipeline for each fold, from one pass."""
    task, watches = context.task, decider.tensors["watched"]
    most, sets = min(DRAWN, max(16, _MOST_DRAWN // len(feed))), context.settings.guard.sets
    # By method, then for the answers and for each watch, then by batch.
    pieces: list[list[list[dict[str, Tensor]]]] = [[[] for _ in range(1 + len(watches))] for _ in methods]
    images: list[list[dict[str, Tensor]]] = [[] for _ in methods]
    with context.progress.step(title, len(feed)) as advance:
        for fold, batch in feed.batches():
            outputs = BatchOutputs(context, feed, batch)
            for versions, own, own_images in zip(methods, pieces, images, strict=True):
                output = feed.watch.checked(outputs.calibrated(versions[fold]), batch)
                sought = (task.sought(output, batch, most, each) for each in watches)
                for table, sample in zip(own, [task.sample(output, batch, most), *sought], strict=True):
                    table.append(_columns(sample, batch, decider, sets))
                if (statistics := task.image_statistics(output, batch)) is not None:
                    own_images.append({"statistics": statistics, "fold": torch.full((len(batch),), fold)})
            if feed.whole:  # the test set, of which this is a part, is yet to come
                outputs.spool()
            advance(len(batch))
    return [
        SetReadings(
            _joined(answers, feed), tuple(_joined(table, feed) for table in watched), join_on_host(rows) if rows else {}
        )
        for (answers, *watched), rows in zip(pieces, images, strict=True)
    ]


def _columns(sample: Sample, batch: Batch, decider: Decider, sets: str) -> dict[str, Tensor]:
    assert sample.truth is not None
    reading = decider.on(sample.output.logits.device).read(sample.output)
    conformity = reading.confidence
    if decider.gives_sets and reading.probs is not None and sets in CONFORMITIES:
        conformity = CONFORMITIES[sets](reading.probs).gather(1, sample.truth[:, None])[:, 0]
    columns = {name: each for name, each in vars(reading).items() if name != "probs"}
    return columns | {
        "truth": sample.truth,
        "conformity": conformity,
        "positions": sent(batch.positions, sample.images.device)[sample.images],
        "stands_for": sample.weights,
    }


def _joined(pieces: list[dict[str, Tensor]], feed: Feed) -> Readings:
    columns = join_on_host(pieces)
    truth, conformity, positions, stands_for = map(columns.pop, ("truth", "conformity", "positions", "stands_for"))
    groups = group_ranks(feed.images, feed.seed, "blocks")
    readings = Readings(Reading(**columns), truth, conformity, positions, stands_for, feed, groups)
    return readings if stands_for.all() else readings.select(stands_for > 0)
