"""A classifier's guard: it answers with a label for each image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from surefoot.core.estimator import Estimator
from surefoot.core.images import ImageSet
from surefoot.core.predictions import Predictions
from surefoot.data.saved.logits import Kind
from surefoot.models.logits import Classifier
from surefoot.tasks.answers import PROBABILITY_PREFIX, Answers, Row
from surefoot.tasks.classification import saved
from surefoot.tasks.classification.graph import SavedLogits, SavedTopClass
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.postprocessor import RowPostprocessor
from surefoot.tasks.saved_graph import SavedGraph

_MOST_COLUMNS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Labels(Answers):
    """A classifier's answers for N images, each with the guard's decision to accept or refer it.

    Attributes:
        classes: The names of the C classes.
        file: Each image's file, or its position if it was passed in memory.
        label: (N,) int64. The predicted class, or -1 for an unreadable image.
        confidence: (N,) floats. The calibrated probability that the label is right, or NaN for an unreadable image.
        accepted: (N,) booleans. False means that a person should look at the image.
        unfamiliar: (N,) booleans. The image was referred because it is unlike those that the model knows.
        probs: (N, C) calibrated probabilities. None if only the top class was saved.
        prediction_set: (N, C) booleans that mark a conformal set of classes. None if the guard makes no sets.
        novelty: (N,) log-odds that the image is unfamiliar. None if the guard cannot detect unknown inputs.
        positive: The number of the positive class. None if the guard has none.

    Example:
        >>> import torch, surefoot
        >>> truth = torch.arange(600) % 3
        >>> logits = 4 * torch.eye(3)[truth] + torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> answers = surefoot.score(logits, truth, methods="vanilla").guard(torch.tensor([[6.0, 0, 0], [0, 0, 6.0]]))
        >>> answers.label.tolist(), answers.probs.shape
        ([0, 2], torch.Size([2, 3]))
    """

    probs: Tensor | None
    prediction_set: Tensor | None
    novelty: Tensor | None
    positive: int | None = field(default=None, kw_only=True)

    columns = (*Answers.columns, "prediction_set")

    def rows(self) -> Iterator[Row]:
        """Yield the rows that `surefoot predict --csv` writes, as dicts: one for each image.

        A row ends in each class's probability, as `p_NAME`. Of more than 50 classes, only a positive one has that.
        """
        if self.probs is None:
            yield from super().rows()
            return
        are_few = len(self.classes) <= _MOST_COLUMNS
        shown = [number for number in range(len(self.classes)) if are_few or number == self.positive]
        names = [PROBABILITY_PREFIX + self.classes[number] for number in shown]
        for position, (row, probs) in enumerate(zip(super().rows(), self.probs[:, shown].tolist(), strict=True)):
            yield row | (dict.fromkeys(names) if position in self.errors else dict(zip(names, probs, strict=True)))

    @property
    def _per_image(self) -> list[str]:
        return [name for name in super()._per_image if name != "positive"]

    def answered_rows(self) -> Iterator[Row]:
        """Yield a row for each image, with the names of the classes in its prediction set."""
        columns = (each.tolist() for each in (self.label, self.confidence, self.accepted, self.unfamiliar))
        for *values, names in zip(self.file, *columns, self._sets(), strict=True):
            yield self.row(*values) | {"prediction_set": names}

    def _sets(self) -> Sequence[list[str] | None]:
        """Return the names in each image's prediction set, the likeliest first."""
        if self.prediction_set is None or self.probs is None:
            return [None] * len(self)
        members = self.prediction_set.nonzero()[self.probs[self.prediction_set].argsort(descending=True, stable=True)]
        sets: list[list[str]] = [[] for _ in self.file]
        for image, label in zip(*members.T.tolist(), strict=True):
            sets[image].append(self.classes[label])
        return sets


class ClassifierPostprocessor(RowPostprocessor[Classification]):
    quality = "accuracy"
    wrappers = (Classifier,)
    sensitive_to_size = True

    @property
    def saved_graph(self) -> type[SavedGraph]:
        return SavedTopClass if isinstance(self.task, TopClassOnly) else SavedLogits

    def open_outputs(self, source: Any, kind: Kind | None, dimensions: int) -> ImageSet:
        return saved.open_for_guard(source, kind, self.task, self.reading)

    def signals(self, output: Predictions, images: int) -> dict[str, Tensor]:
        probs = output.logits.softmax(1)
        found = {"confidence": probs.amax(1) if output.top_label is None else probs[:, 1], "novelty": output.novelty}
        return {name: values for name, values in found.items() if values is not None}

    def graph_outputs(self, output: Predictions, decider: Estimator, shown: Sequence[int]) -> dict[str, Tensor]:
        found = super().graph_outputs(output, decider, shown)
        return {name: each for name, each in found.items() if name != "probs" or output.top_label is None}

    def answers_of(self, outputs: Mapping[str, Tensor], files: list[str]) -> Labels:
        given: dict[str, Any] = {"probs": None, "prediction_set": None, "novelty": None, **outputs}
        positive = self.task.screening.positive if self.task.screening else None
        return Labels(self.task.classes, files, **given, positive=positive)
