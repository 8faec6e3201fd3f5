"""All that differs between classifiers, segmenters and detectors. Other code is handed a Task and never asks which."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.estimator import Estimator
from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.images import Batch, ImageSet
from surefoot.core.metric import Evaluation, Metric, Outcomes
from surefoot.core.pipeline import Pipeline, Raw
from surefoot.core.predictions import AnswerSample, LabelledPredictions, Predictions
from surefoot.core.shift import Warp

# The clean test set gets every detail, other labelled sets get the metrics, and unlabelled ones only confidences.
Scope = Literal["detailed", "labelled", "unlabelled"]
# A head's mean loss, from (N, classes, *spatial) logits, and scores and labels of (N, *spatial). Void labels are -1.
Criterion = Callable[[Tensor, Tensor, Tensor], Tensor]


class Rerun(Protocol):
    """Loads a few test images, a batch each, for pictures; with each, a function that runs the method on it again."""

    def __call__(self, positions: Sequence[int]) -> Iterable[tuple[Batch, Callable[[], Predictions]]]: ...


@dataclass(frozen=True)
class Evidence:
    """One method's results on the clean test set, or an unknown one, for a task to make tables and pictures from."""

    method: str
    evaluation: Evaluation
    images: ImageSet
    replay: Rerun
    others: tuple["Evidence", ...] = ()  # the other methods', beside the baseline's
    recommended: str = ""


@dataclass(frozen=True)
class Task(ABC):
    """Its fields are its settings; they are part of every cache key."""

    classes: tuple[str, ...]
    small_outputs: ClassVar[bool] = True  # so that every pass of a batch can be kept
    merges_slowly: ClassVar[bool] = False  # so that even saved outputs are worth merging only once
    one_row_per_image: ClassVar[bool] = False  # `calibration_rows` gives one for each, with the image's own seed
    takes_heads: ClassVar[bool] = False
    classifies_images: ClassVar[bool] = False  # a model's answer is one class for a whole image
    alarm_metric: ClassVar[str] = "false_alarms"  # what the ratio of `false_alarms` is called
    default_shifts: ClassVar[tuple[str, ...]] = ("noise", "blur", "rotation")
    shift_notes: ClassVar[Mapping[str, str]] = {}  # by a shift's name: what the report must say if it is run

    @property
    @abstractmethod
    def profile(self) -> Profile: ...

    @abstractmethod
    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        """The mean training loss of one pass."""

    def head_loss(self, raw: Raw, batch: Batch, criterion: Criterion) -> Tensor:
        """`loss` for a head's `logits` and `score`, with its criterion in place of cross-entropy. See `takes_heads`."""
        raise NotImplementedError

    @abstractmethod
    def warp(self, targets: Any, warp: Warp) -> Any:
        """A batch's targets, after its images were moved."""

    def flipped_back(self, raw: Raw, axes: tuple[int, ...]) -> Raw:
        """Undo, in a network's output, a mirroring of its images. A class for a whole image needs no change.

        Args:
            raw: Passes on the mirrored images. Each tensor is (passes, N, ...).
            axes: The mirrored axes, counted from the end: -1 is the width. It is empty for the images as they are.
        """
        return raw

    @abstractmethod
    def merge(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """One answer from the passes of one or more predictors."""

    def merge_apart(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """`merge`, with `member_logits` and any features for scores to read."""
        return self.merge(passes, batch)

    @abstractmethod
    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        """What calibrators may be fitted on. The engine keeps a bounded, uniform sample of them."""

    @abstractmethod
    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        """In as many pieces as suits the cache. The batch may be unlabelled."""

    @abstractmethod
    def metric_types(self, scope: Scope) -> Sequence[type[Metric]]:
        """What to count. One must be a Ranking, from which the out-of-distribution metrics are made."""

    @property
    @abstractmethod
    def decider(self) -> Estimator:
        """The kind of last stage that a guard has, before its thresholds are set."""

    @abstractmethod
    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        """The answers that a guard is judged by. Where an image has too many, `most` are drawn at random."""

    def sample_positives(self, output: Predictions, batch: Batch, most: int, classes: Tensor) -> AnswerSample:
        """A row for each thing of these classes (booleans), with the answer that would find it."""
        sample = self.sample_answers(output, batch, most)
        assert sample.truth is not None
        return replace(sample, stands_for=to_device(classes, sample.truth.device)[sample.truth].float())

    def image_statistics(self, output: Predictions, batch: Batch) -> Tensor | None:
        """A row for each labelled image, for `fit_decider`. None where the task learns nothing from whole images."""
        return None

    def fit_decider(self, decider: Estimator, statistics: Tensor) -> Estimator:
        """The decider, with what it learned from the `image_statistics` of held-out images. There may be no rows."""
        return decider

    def input_requirements(self, held_out: ImageSet, pipeline: Pipeline) -> tuple[str, Mapping[str, Any]]:
        """What a guard's new inputs must be like for its thresholds to apply.

        It returns a sentence for the guard's promise, and JSON that the task's Postprocessor finds in its `reading`.
        """
        return "", {}

    def image_metrics(
        self, output: Predictions, batch: Batch, decider: Estimator
    ) -> Mapping[str, tuple[Tensor, Tensor]]:
        """The figures of a guard that decides on whole images as well as on the answers within them.

        Each has the name of its metric, and is a part and a whole between 0 and 1 for each image of the batch. The
        metric is the sum of the parts over the sum of the wholes. The batch may be unlabelled.
        """
        return {}

    def false_alarms(self, sample: AnswerSample, raised: Tensor, classes: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """For each image: the rows raised for these classes without cause, and what that is out of."""
        assert sample.truth is not None
        others = ~classes[sample.truth]
        return sample.by_image(raised & others, images), sample.by_image(others, images)

    @property
    def class_groups(self) -> Mapping[str, Sequence[int]]:
        """Names that `max_miss` takes beside the classes'. The first is meant where it names none."""
        return {}

    @property
    def training_settings(self) -> object:
        """Those that the loss depends on. Trained weights outlive a change to any other."""
        return self

    def batch_size(self, image_shape: Sequence[int]) -> int:
        """How many images of this shape (empty beside saved outputs) to evaluate at a time."""
        return max(1, (1 << 22) // max(math.prod(image_shape), 4 * len(self.classes)))

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        return ()

    def notes(self, evidence: Evidence) -> Sequence[str]:
        """How the figures were made."""
        return ()

    def warnings(self, evidence: Evidence) -> Sequence[str]:
        """What belongs in the verdict."""
        return ()

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        return ()

    def unknowns_gallery(self, evidence: Evidence) -> Gallery:
        """The images of an unknown set that fooled the method most. Saved outputs, having none, are not asked."""
        return Gallery("", "", ())

    def write_predictions(self, evidence: Evidence) -> None:  # noqa: B027
        """Write any files of the recommended method's answers that the task's settings ask for."""

    rows = property(lambda self: self.calibration_rows)  # MOVED
    sample = property(lambda self: self.sample_answers)  # MOVED
    positives = property(lambda self: self.sample_positives)  # MOVED
    fooled = property(lambda self: self.unknowns_gallery)  # MOVED
    export = property(lambda self: self.write_predictions)  # MOVED
    fitted_decider = property(lambda self: self.fit_decider)  # MOVED
    image_decisions = property(lambda self: self.image_metrics)  # MOVED
    rows_up_to = property(lambda self: lambda seed, *rest: self.calibration_rows(*rest, seed))  # MOVED
