"""The contract of a task: all that differs between classifiers, segmenters and detectors.

Code outside `surefoot.tasks` is handed a `Task`, and never asks which one it has. A new task has three parts, which
`tasks/registry.py` lists:

- a `Task`, described here, which turns a network's output into predictions, and compares those with the labels;
- a `TaskLoader` (`tasks/loader.py`), which opens the user's data, model and saved outputs;
- a `Postprocessor` (`tasks/postprocessor.py`), which turns predictions into the answers of a deployed guard.

`tasks/classification` is the shortest example. A task defines what one answer is: an image's class, a pixel's class or
a box. Calibration, curves, thresholds and intervals are written once, for any kind of answer.

The methods below are in the order in which a run calls them. Only the abstract ones must be written.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.estimator import Estimator
from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.image_quality import ImageQuality
from surefoot.core.images import Batch, ImageSet
from surefoot.core.metric import Evaluation, MetricType, Outcomes, sums_by_cell
from surefoot.core.pipeline import Pipeline, Raw
from surefoot.core.predictions import AnswerSample, Embedded, LabelledPredictions, Predictions
from surefoot.core.shift import Warp

# Which metrics a set gets: every detail for the clean test set, the main ones for other labelled sets, and only
# those of confidence for unlabelled sets.
Scope = Literal["detailed", "labelled", "unlabelled"]
# The mean loss of an uncertainty head, from (N, classes, *spatial) logits and (N, *spatial) scores and labels.
# A label of -1 is ignored.
Criterion = Callable[[Tensor, Tensor, Tensor], Tensor]


class Rerun(Protocol):
    """Loads the test images at some positions again, so that a task can draw them.

    It yields a batch of one image for each position, with a function that runs the method on that batch.
    """

    def __call__(self, positions: Sequence[int]) -> Iterable[tuple[Batch, Callable[[], Predictions]]]: ...


@dataclass(frozen=True)
class Evidence:
    """One method's results on one set of images, from which a task makes its tables and pictures.

    Attributes:
        method: The method's name.
        evaluation: Its metrics on the set.
        images: The set: the clean test images, or a set of unknown ones.
        replay: Loads single images of the set and predicts on them again.
        others: The same for each other method. Only the baseline's evidence has them.
        recommended: The name of the method that the run recommends.
        stages: The method's calibrator and score, as they would be deployed.
    """

    method: str
    evaluation: Evaluation
    images: ImageSet
    replay: Rerun
    others: tuple["Evidence", ...] = ()
    recommended: str = ""
    stages: tuple[Estimator, ...] = ()


class ImageOutcomes(NamedTuple):
    """What a guard does to N images that its answers alone do not show."""

    events: Mapping[str, Tensor]  # (N,) booleans, by the name of the metric that is their share
    members: Tensor | None = None  # (N, classes): how many true instances of each class an image has
    missed: Tensor | None = None  # how many of those are neither answered nor referred


@dataclass(frozen=True)
class Task(ABC):
    """What a run needs to know about one kind of prediction.

    A task is a frozen dataclass. Its fields are its settings: they are part of every cache key, and a guard stores them
    as JSON. The class variables tell the engine what it may assume.

    Attributes:
        classes: The class names, in the order of the model's outputs.
        small_outputs: The outputs of every forward pass of a batch are small enough to keep in memory.
        merges_slowly: `merge` is slow, so that its result is worth storing even for saved outputs.
        one_row_per_image: `calibration_rows` gives exactly one row for each image, with that image's seed.
        takes_heads: An uncertainty head, such as the evidential one, can be trained. It needs `head_loss`.
        classifies_images: An answer is one class for a whole image.
        second_opinion: The name of the score that `--second-opinion` adds. It is empty if the task has none.
        embeds_patches: `with_embedding` reads the encoder's patch tokens as well as its vector.
        alarm_metric: The name of the metric that `false_alarms` counts.
        default_shifts: The shifts that an audit applies when the user names none.
    """

    classes: tuple[str, ...]
    small_outputs: ClassVar[bool] = True
    merges_slowly: ClassVar[bool] = False
    one_row_per_image: ClassVar[bool] = False
    takes_heads: ClassVar[bool] = False
    classifies_images: ClassVar[bool] = False
    second_opinion: ClassVar[str] = ""
    embeds_patches: ClassVar[bool] = False
    alarm_metric: ClassVar[str] = "false_alarms"
    default_shifts: ClassVar[tuple[str, ...]] = ("noise", "blur", "rotation")

    @property
    @abstractmethod
    def profile(self) -> Profile:
        """How the report speaks of this task: its name, what an answer is called, and its headline metrics."""

    @abstractmethod
    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        """Return the mean training loss, as a scalar.

        Args:
            raw: What the wrapped network returned for the batch, in one forward pass.
            batch: The training images and their targets.
        """

    def head_loss(self, raw: Raw, batch: Batch, criterion: Criterion) -> Tensor:
        """Return the mean training loss of a network with an uncertainty head. Only `takes_heads` tasks need it.

        Args:
            raw: A dict of the head's `logits` and its `score`.
            batch: The training images and their targets.
            criterion: The head's own loss, to be used in place of cross-entropy.
        """
        raise NotImplementedError

    @abstractmethod
    def warp(self, targets: Any, warp: Warp) -> Any:
        """Return a batch's targets after a geometric shift or augmentation has moved its images.

        Args:
            targets: The batch's labels, masks or boxes, or None if it is unlabelled.
            warp: How each image was moved. Class labels do not change under it.
        """

    @property
    def shift_notes(self) -> Mapping[str, str]:
        """A caveat that the report must give if a shift is run, by that shift's name."""
        return {}

    def flipped_back(self, raw: Raw, axes: tuple[int, ...]) -> Raw:
        """Undo, in a network's output, a mirroring of its images. A class for a whole image needs no change.

        Args:
            raw: Passes on the mirrored images. Each tensor is (passes, N, ...).
            axes: The mirrored axes, counted from the end: -1 is the width. It is empty for the images as they are.
        """
        return raw

    @abstractmethod
    def merge(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """Average the forward passes of one or more networks into one uncalibrated prediction for each answer.

        Args:
            passes: The networks' outputs, a few passes at a time. Each tensor is (passes, N, ...).
            batch: The N images that they are for.
        """

    def merge_with_members(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """Like `merge`, but also keep each pass's logits and any features, for the scores that need those."""
        return self.merge(passes, batch)

    def with_embedding(self, output: Predictions, embedded: Embedded, batch: Batch) -> Predictions:
        """Add a general encoder's view to the predictions, for an estimator that needs the "embedding".

        A task whose rows are not its images overrides this. An export traces it, so it is plain torch.

        Args:
            output: The merged predictions.
            embedded: A vector for each of the batch's images, and their patch tokens if the task `embeds_patches`.
            batch: The images.
        """
        if self.embeds_patches:
            return replace(output, per_image=output.per_image._replace(patches=embedded.patches))
        return replace(output, embedding=embedded.vector)

    def known_patches(self, batch: Batch, grid: Sequence[int]) -> Tensor:
        """Mark the patches that show only what the model was taught, as (N, *grid) booleans on the CPU.

        Args:
            batch: Labelled held-out images.
            grid: The rows and columns of patches that cover each image.
        """
        return torch.ones(len(batch), *grid, dtype=torch.bool)

    def adapted(self, estimator: Estimator) -> Estimator:
        """Return what this task fits in place of a calibrator or score, or raise Inapplicable. By default, itself."""
        return estimator

    @abstractmethod
    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        """Pair each answer with its label, as the flat rows on which calibrators and scores are fitted.

        Each row gets a seed of its own. Where the rows are too many, the engine keeps those with the lowest seeds.

        Args:
            output: The merged predictions.
            batch: Labelled held-out images.
            max_seed: Rows with a higher seed will be dropped, so a task may save time by leaving them out.
        """

    @abstractmethod
    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        """Compare predictions with the labels: each answer's confidence, and whether it is right.

        Args:
            output: The calibrated predictions.
            batch: The images. If they are unlabelled, only the confidences count.

        Returns:
            What the metrics are updated with. It may come in several pieces, so that each fits in the CPU's cache.
        """

    def missed(self, output: Predictions, batch: Batch) -> Tensor | None:
        """Count, for each labelled image, what is there but got no answer, such as the objects that no box found.

        It is None for a task that answers everything. When slices are compared, these count as errors.
        """
        return None

    def class_counts(self, outcomes: Outcomes) -> tuple[Tensor, Tensor] | None:
        """Count some labelled outcomes by image and class, so that two runs can be compared class by class.

        It is called after the metrics were updated with them. A task that `classifies_images` needs no such counts.

        Returns:
            The positions of M images, and an (M, classes, 3) tensor: the right answers, the true members of the class,
            and all the answers that name it.
        """
        return None

    def select_images(self, output: Predictions, places: Tensor) -> Predictions:
        """Return the predictions for some of a batch's images. A task whose rows are not its images overrides this.

        Args:
            output: The calibrated predictions for the whole batch.
            places: The places of those images in the batch, ascending and on the CPU.
        """
        rows = output.select(to_device(places, output.logits.device))
        return replace(rows, per_image=output.per_image.select(places))

    def losses_by_image(self, output: Predictions, batch: Batch, images: int) -> Tensor:
        """Return a row with each image's sum of the profile's `ranked_by` loss, and one with its number of terms.

        Args:
            output: The predictions.
            batch: Labelled images.
            images: The size of their set. The result has a column for each of its images.
        """
        total: Any = 0
        for outcomes in self.outcomes(output, batch):
            columns = map(outcomes.weighted, (outcomes.losses[self.profile.ranked_by], None))
            total = total + torch.stack([sums_by_cell(outcomes.positions, images, each).double() for each in columns])
        return total

    @abstractmethod
    def metric_types(self, scope: Scope) -> Sequence[MetricType]:
        """Return the metrics to compute on a set. One must be a `Ranking`, which the OOD metrics are made from."""

    @property
    @abstractmethod
    def decider(self) -> Estimator:
        """The last stage of this task's guard, which accepts or refers each answer. Its thresholds are not yet set."""

    @abstractmethod
    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        """Return the answers on which a guard's thresholds are set and tested, each with its true class.

        Args:
            output: The calibrated predictions.
            batch: The images, which may be unlabelled.
            most: The most answers to take from one image. Of more, a random sample is drawn and weighted.
        """

    def sample_positives(self, output: Predictions, batch: Batch, most: int, classes: Tensor) -> AnswerSample:
        """Return the true instances of some classes, each with the answer that would find it, for `--max-miss`.

        Args:
            output: The calibrated predictions.
            batch: Labelled images.
            most: The most instances to take from one image.
            classes: (classes,) booleans that mark the classes which must not be missed.
        """
        sample = self.sample_answers(output, batch, most)
        assert sample.truth is not None
        return replace(sample, stands_for=to_device(classes, sample.truth.device)[sample.truth].float())

    @property
    def image_quality(self) -> ImageQuality | None:
        """How a guard judges each image as a whole. It is None where an image has only one answer."""
        return None

    def input_requirements(self, held_out: ImageSet, pipeline: Pipeline) -> tuple[str, Mapping[str, Any]]:
        """Say what a guard's new inputs must be like for its thresholds to apply.

        Args:
            held_out: The images or saved outputs that the guard was fitted on.
            pipeline: The guard's fitted pipeline.

        Returns:
            A sentence for the guard's promise, and JSON that the task's `Postprocessor` later finds in its `reading`.
        """
        return "", {}

    def image_outcomes(self, output: Predictions, batch: Batch, decider: Estimator) -> ImageOutcomes:
        """Return what else a guard is measured by, where it also refers things that are no answers.

        Args:
            output: The calibrated predictions.
            batch: The images, which may be unlabelled.
            decider: The guard's last stage.
        """
        return ImageOutcomes({})

    def sample_negatives(self, output: Predictions, batch: Batch, classes: Tensor) -> AnswerSample | None:
        """Return all that could be a false alarm of these classes, for `false_alarms`. None stands for the answers."""
        return None

    def false_alarms(self, sample: AnswerSample, raised: Tensor, classes: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """Count what a `--max-miss` promise costs: the answers that are flagged although they are of no such class.

        Args:
            sample: The batch's answers, from `sample_negatives` or else `sample_answers`.
            raised: A boolean for each answer: the guard flagged it as possibly one of the classes.
            classes: (classes,) booleans that mark the classes which must not be missed.
            images: The number of images in the batch.

        Returns:
            The (images,) numerators and denominators of the metric that `alarm_metric` names.
        """
        assert sample.truth is not None
        others = ~classes[sample.truth]
        return sample.by_image(raised & others, images), sample.by_image(others, images)

    @property
    def class_groups(self) -> Mapping[str, Sequence[int]]:
        """Named groups of classes that `--max-miss` accepts, such as "foreground". The first is its default."""
        return {}

    @property
    def training_settings(self) -> object:
        """The settings that the loss depends on. Cached trained weights stay valid when any other setting changes."""
        return self

    def batch_size(self, image_shape: Sequence[int]) -> int:
        """Return how many images to evaluate at a time.

        The shape is the (channels, *spatial) of an image, or of saved maps that are all alike. For other saved outputs
        it is ().
        """
        return max(1, (1 << 22) // max(math.prod(image_shape), 4 * len(self.classes)))

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        """Return the task's own tables, such as the figures for each class. Each becomes a CSV file."""
        return ()

    def notes(self, evidence: Evidence) -> Sequence[str]:
        """Return sentences for the report on how the figures were made."""
        return ()

    def warnings(self, evidence: Evidence) -> Sequence[str]:
        """Return sentences that are important enough for the verdict."""
        return ()

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        """Return the task's pictures for the report, such as the most confident mistakes."""
        return ()

    def unknowns_gallery(self, evidence: Evidence) -> Gallery:
        """Return pictures of the unknown images that the method was surest about. Saved outputs have none."""
        return Gallery("", "", ())

    def write_predictions(self, evidence: Evidence) -> None:  # noqa: B027
        """Write the recommended method's predictions to files, if the task's settings ask for that."""
