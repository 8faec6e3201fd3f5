"""The one table from which a guard's thresholds are set: a few numbers for each of its answers on labelled images."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from surefoot.conformal.prevalence import answers_at_prevalence
from surefoot.conformal.promises import Positives, ScoredAnswers
from surefoot.conformal.quantiles import CONFORMITIES, group_weights
from surefoot.core.columns import join_on_host
from surefoot.core.cores import Step
from surefoot.core.devices import to_device
from surefoot.core.images import Batch
from surefoot.core.metric import places_above
from surefoot.core.predictions import AnswerSample, Predictions
from surefoot.core.screening import Screening
from surefoot.core.task import Task
from surefoot.data.loader import Loader
from surefoot.data.splits import group_ranks, has_stated_groups
from surefoot.guard.image_table import ImageTable
from surefoot.tasks.deciders import Decider, DecisionInputs

DRAWN = 2048  # pixels an image, at most
_MOST_DRAWN = 1 << 19  # in all
_ANSWER = -1
_COLUMNS = ("constraint", "truth", "conformity", "positions", "stands_for")


@dataclass(frozen=True)
class AnswerTable:
    """Flat rows, on the CPU. A row is an answer, or else a positive: a true instance of a constraint's classes."""

    inputs: DecisionInputs
    constraint: Tensor  # the number of the constraint that a positive belongs to, and -1 for an answer
    truth: Tensor
    conformity: Tensor  # of the true class; for a box that is a hit, the margin that it needs
    positions: Tensor  # of each row's image
    stands_for: Tensor  # how many of its image's answers each row represents
    loader: Loader
    groups: Tensor  # of each of the loader's images
    images: ImageTable | None = None  # where the guard also judges whole images
    screening: Screening | None = None

    def select(self, keep: Tensor) -> Self:
        """The rows that these booleans mark."""
        if len(rows := places_above(keep, 0)) == len(keep):
            return replace(self)
        inputs = {name: each.index_select(0, rows) for name, each in vars(self.inputs).items() if each is not None}
        columns = {name: getattr(self, name).index_select(0, rows) for name in _COLUMNS}
        return replace(self, inputs=DecisionInputs(**inputs), **columns)

    def among(self, images: Tensor) -> Self:
        """The rows of the loader's images that these booleans mark."""
        return replace(self.select(images[self.positions]), images=self.images and self.images.among(images))

    def without(self, fold: int) -> Self:
        """The rows of the images of the other folds."""
        return self.among(self.loader.folds != fold)

    @cached_property
    def answers(self) -> Self:
        """The rows that are answers."""
        return self.select(self.constraint == _ANSWER)

    def group_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group, counted from 0, and its weight: groups count equally, as do the images of a group."""
        return group_weights(self.positions.numpy(), self.groups.numpy())

    def scores(self, decider: Decider) -> Tensor:
        """The score of every answer, or of every image if the decider's threshold is on those."""
        return self.images.scores(decider) if self.images and decider.by_image else self.answers.inputs.score

    def scored_answers(self, decider: Decider) -> ScoredAnswers:
        """The answers, or else the whole images, that this decider accepts, for setting a threshold on their score."""
        if self.images and decider.by_image:
            return self.images.scored_answers(decider)
        shown = self.answers.select(self.answers.inputs.shown)
        inputs, single = shown.inputs, self._is_one_row_a_group(decider.dense)
        columns = inputs.score, inputs.label != shown.truth, 1 - inputs.confidence, shown.stands_for
        kept, positions = decider.accepts(inputs).numpy(), shown.positions.numpy()
        answers = [each.double().numpy() for each in columns], kept, positions, self.groups.numpy(), single
        if (terms := self.screening) and terms.prevalence:
            return answers_at_prevalence(terms.prevalence, shown.truth.numpy() == terms.positive, *answers)
        return ScoredAnswers.of(*answers)

    def answered(self, decider: Decider) -> float:
        """The share of the answers, or else of the whole images, that this decider accepts."""
        if self.images and decider.by_image:
            return len(self.images.scored_answers(decider).scores) / len(self.images.positions)
        inputs, weights = self.answers.inputs, self.answers.stands_for
        return float(weights[decider.accepts(inputs)].sum() / weights[inputs.shown].sum().clamp(min=1))

    def positives(self, decider: Decider, constraint: int) -> Positives:
        """The true instances of one constraint's classes, for setting the threshold that finds them."""
        table = self.select(self.constraint == constraint)
        single = self._is_one_row_a_group(decider.has_many_positives(constraint))
        scores = decider.positive_scores(table.inputs)[:, constraint].double().numpy()
        _, image, rows = np.unique(table.positions.numpy(), return_inverse=True, return_counts=True)
        pooled = None if self.loader.groups == len(self.loader) else 1 / rows[image]
        return Positives(scores, *group_weights(table.positions.numpy(), self.groups.numpy(), single), single, pooled)

    def _is_one_row_a_group(self, has_many: bool) -> bool:
        """Whether each group is one row, apart from any copies of it. `has_many` says that an image can have many."""
        return not has_many and not has_stated_groups(self.loader.images)


@dataclass
class AnswerCollector:
    """Builds an AnswerTable a batch at a time, without waiting for the device."""

    task: Task
    decider: Decider  # it says which classes are constrained; its thresholds play no part
    loader: Loader
    sets: str  # the kind of prediction set, or "none"
    _rows: list[dict[str, Tensor]] = field(default_factory=list)
    _images: list[dict[str, Tensor | None]] = field(default_factory=list)

    def read(self, output: Predictions, batch: Batch) -> Step:
        """Make a batch's rows, in any thread, and return the step that adds them."""
        most = min(DRAWN, max(16, _MOST_DRAWN // len(self.loader)))
        rows = [self._rows_of(self.task.sample_answers(output, batch, most), batch, _ANSWER)]
        for constraint, classes in enumerate(() if batch.targets is None else self.decider.tensors["constrained"]):
            rows.append(self._rows_of(self.task.sample_positives(output, batch, most, classes), batch, constraint))
        return partial(self._add, rows, output.per_image._asdict() | {"positions": batch.positions})

    def _add(self, rows: list[dict[str, Tensor]], images: dict[str, Tensor | None]) -> None:
        self._rows += rows
        self._images.append(images)

    def table(self) -> AnswerTable:
        columns, groups = join_on_host(self._rows), group_ranks(self.loader.images, self.loader.seed, "blocks")
        own, quality = {name: columns.pop(name) for name in _COLUMNS}, self.task.image_quality
        images = None if quality is None else ImageTable.of(quality, self._images, self.loader, groups)
        inputs, screening = DecisionInputs(**columns), self.task.profile.screening
        table = AnswerTable(inputs, loader=self.loader, groups=groups, images=images, screening=screening, **own)
        return table.select(table.stands_for > 0)

    def _rows_of(self, sample: AnswerSample, batch: Batch, constraint: int) -> dict[str, Tensor]:
        truth = torch.full_like(sample.images, -1) if sample.truth is None else sample.truth  # unknown, so never right
        inputs = self.decider.on(sample.output.logits.device).read(sample.output)
        conformity = sample.output.extras.get("needed_margin", inputs.confidence)
        if self.decider.gives_sets and inputs.probs is not None and self.sets in CONFORMITIES:
            conformity = CONFORMITIES[self.sets](inputs.probs).gather(1, truth.clamp(min=0)[:, None])[:, 0]
        own = {
            "constraint": torch.full((len(conformity),), constraint),
            "truth": truth,
            "conformity": conformity,
            "positions": to_device(batch.positions, sample.images.device)[sample.images],
            "stands_for": sample.weights,
        }
        return {name: each for name, each in vars(inputs).items() if name != "probs"} | own
