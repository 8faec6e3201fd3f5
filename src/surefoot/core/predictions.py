"""What a method says about some images, with or without the right answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from surefoot.core.devices import to_device

FOLDS = 5
# Groups of images. With fewer, leaving one out changes too much of what is known about its class: a fit could learn
# from that change, which no new image shares.
FEWEST_OF_A_CLASS = 8


@dataclass(frozen=True)
class Decision:
    """What a guard does with each answer. Each tensor has the answers' shape: (rows, *spatial)."""

    label: Tensor
    confidence: Tensor  # calibrated, of that label
    accepted: Tensor
    unfamiliar: Tensor  # referred because the input is new to the model, rather than because it is unsure
    prediction_set: Tensor | None = None  # (rows, classes) booleans
    shown: Tensor | None = None  # for boxes: the others are too weak to be either accepted or referred
    # For pixels, as (rows, constraints, *spatial) with one map for each --max-miss: the pixel has another label, but is
    # too likely to be of that constraint's classes. It is referred.
    suspected: Tensor | None = None
    margin: Tensor | None = None  # for boxes: how far to move each side outward, as a share of the width or height


class PerImage(NamedTuple):
    """What is known of N images as a whole, where each has many answers. Each tensor has a row for each image."""

    summary: Tensor | None = None  # of its answers, from `ImageQuality.summarise`
    truth: Tensor | None = None  # how right they are, from the same
    novelty: Tensor | None = None  # higher where the image is less like the held-out ones
    patches: Tensor | None = None  # (N, width, grid rows, grid columns): a general encoder's view of each part of it

    def select(self, places: Tensor) -> "PerImage":
        """The rows of the images at these places in the batch, which are given on the CPU."""
        return PerImage(*(None if each is None else each[to_device(places, each.device)] for each in self))


@dataclass(frozen=True)
class Predictions:
    """A method's answers. Each tensor has a row for each image, or for each box that was found in one."""

    logits: Tensor  # (rows, classes, *spatial): log-probabilities, up to a constant for each row and position
    # Where a model gives only a class and a score (top-1 files, boxes), this is the class, and `logits` has the two
    # columns (wrong, right).
    top_label: Tensor | None = None
    mutual_information: Tensor | None = None  # between passes or members, before any calibration
    extras: Mapping[str, Any] = field(default_factory=dict)  # the task's own, such as the boxes' corners
    score: Tensor | None = None  # (rows, *spatial): orders the answers in place of their confidence, highest first
    novelty: Tensor | None = None  # the log-odds that the input is unfamiliar
    fitted_on: Tensor | None = None  # booleans: a stage recognises the image as one that it was fitted on
    member_logits: Tensor | None = None  # (rows, members, classes, *spatial): each pass of each network, uncalibrated
    features: Tensor | None = None  # (rows, members, width): what a classifier's last layer is given
    downsampled: Tensor | None = None  # (rows, 49): a classifier's input, in grey and at 7×7
    channel_stds: Tensor | None = None  # (rows, layers, channels): of the first network's early layers, without dropout
    embedding: Tensor | None = None  # (rows, width): a frozen general encoder's view of the row's image
    encoder_label: Tensor | None = None  # the class that a stage gives the image from its embedding alone
    regions: Tensor | None = None  # (rows, 5): a box's image, and its corners in shares of that image
    per_image: PerImage = field(default_factory=PerImage)
    full_size: bool = False  # the maps will be judged as they are, without being interpolated first
    # What the logits have yet to be divided by. It differs from 1 only in full-size maps that are being measured, or
    # that a guard is fitted on, where a divided copy would take long to make.
    divisor: float = 1.0
    decision: Decision | None = None  # from a guard's last stage

    @property
    def columns(self) -> dict[str, Tensor]:
        """The fields that hold a tensor, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, keep: Tensor) -> Self:
        """The rows that a boolean mask marks, or those at some positions. Extras that are not tensors are dropped."""
        places = keep.nonzero()[:, 0] if keep.dtype == torch.bool else keep

        def taken(columns: Mapping[str, Any]) -> dict[str, Any]:
            tensors = ((name, each) for name, each in columns.items() if isinstance(each, Tensor))
            # This copies whole rows, which is several times as quick as indexing.
            return {name: each.index_select(0, places.to(each.device)) for name, each in tensors}

        return replace(self, extras=taken(self.extras), **taken(vars(self)))


class Embedded(NamedTuple):
    """What a frozen general encoder makes of N images, in float32."""

    vector: Tensor  # (N, width), for the whole image
    patches: Tensor | None = None  # (N, width, rows, columns), which cover the whole image


class LastLayer(NamedTuple):
    """The linear layer that turns a network's features into its logits."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """One network's features on images of the classes that it knows."""

    features: Tensor  # (images, width)
    labels: Tensor
    last_layer: LastLayer | None = None


@dataclass(frozen=True, kw_only=True)
class LabelledPredictions(Predictions):
    """What an estimator is fitted on: predictions without spatial axes, and the right answers."""

    labels: Tensor  # the column of `logits` that came true
    blocks: Tensor  # rows of one block may depend on each other, so they are left out together
    seeds: Tensor  # one a row, derived from its image's. Where rows are too many, those with the lowest are kept.
    multi_hot: Tensor | None = None  # (rows, labels) booleans, where each column of `logits` is a sigmoid's own
    iou_targets: Tensor | None = None  # for boxes: the overlap with the matched object, or 0
    shift_family: Tensor | None = (
        None  # among shifted copies: 0 for a clean image, else the number of its shift's family
    )
    # For each row, the `blocks_by_class` of its class in the whole held-out set, so that all folds treat a class alike.
    class_blocks: Tensor | None = None
    at_best_temperature: bool = False  # an earlier stage has fitted a temperature on these rows, and applied it
    # These three are supplied to an estimator that needs "training features". The tuples have one entry a network.
    training: tuple[FeatureSet, ...] = ()  # empty if the run has no training images
    last_layers: tuple[LastLayer, ...] = ()
    reveals_images: bool = False  # an image could be read back from its features
    image_values: float = math.inf  # the number of values in one image
    # For an estimator that also needs the "embedding": those of some training images, if the held-out ones are few.
    training_embeddings: FeatureSet | None = None
    unknowns: "LabelledPredictions | None" = None  # rows of classes that the model never learned, labelled -1
    patch_rows: "LabelledPredictions | None" = None  # for masks and boxes: a row with an `embedding` for each patch

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def concatenate(cls, pieces: Sequence[Self]) -> Self:
        """The rows of all the pieces, which must have the same columns."""
        if len(pieces) == 1:
            return pieces[0]
        joined: dict[str, Any] = {name: torch.cat([vars(each)[name] for each in pieces]) for name in pieces[0].columns}
        return replace(pieces[0], **joined)

    def cpu(self) -> Self:
        moved: dict[str, Any] = {name: column.cpu() for name, column in self.columns.items()}
        return replace(self, **moved)

    def sample(self, most: int) -> Self:
        """A uniform sample: the rows with the lowest seeds."""
        return self.select(self.seeds.argsort()[:most])

    def without(self, fold: int) -> Self:
        """The rows of the other folds."""
        rows = self.select(self.blocks % FOLDS != fold)
        unknowns, patch_rows = (
            None if each is None else each.without(fold) for each in (self.unknowns, self.patch_rows)
        )
        return replace(rows, unknowns=unknowns, patch_rows=patch_rows)

    @property
    def blocks_by_class(self) -> Tensor:
        """For each class, how many blocks have a row of it. Up to a few dozen, that is about its number of groups."""
        classes = self.logits.shape[1]
        return ((self.blocks * classes + self.labels).unique() % classes).bincount(minlength=classes)

    @property
    def well_covered(self) -> Tensor:
        """For each class, whether there is enough of it to fit anything on that class alone."""
        if self.class_blocks is None:
            return self.blocks_by_class >= FEWEST_OF_A_CLASS
        enough = self.labels[self.class_blocks >= FEWEST_OF_A_CLASS]
        return enough.bincount(minlength=self.logits.shape[1]) > 0

    def familiar_features(self) -> tuple[FeatureSet, ...]:
        """Each network's features on the training images or, without any, on these rows. Empty if it has none."""
        if self.training or self.features is None:
            return self.training
        layers = self.last_layers or (None,)
        by_network = zip(self.features.chunk(len(layers), 1), layers, strict=True)
        return tuple(
            FeatureSet(each[:, 0] if each.shape[1] == 1 else each.mean(1), self.labels, layer)
            for each, layer in by_network
        )


@dataclass(frozen=True)
class AnswerSample:
    """A batch's answers as flat rows, on which a guard's thresholds are set and tested.

    A row is an image, a box or a randomly drawn pixel.
    """

    output: Predictions  # with no spatial axes
    truth: Tensor | None  # the true class; -1 where nothing is there, and None on unlabelled images
    images: Tensor  # each row's place in the batch
    # How many of its image's answers each row represents. It is 0 for a row that only fills a place: leaving that out
    # would mean waiting for the device to count the others.
    stands_for: Tensor | float = 1.0
    draws: int = 1  # Each run of so many rows is known to be of one image.

    @property
    def weights(self) -> Tensor:
        """With these, a sum over the rows estimates the sum over all the answers."""
        return self.output.logits.new_ones(len(self.images)) * self.stands_for

    def by_image(self, values: Tensor, images: int) -> Tensor:
        """The weighted sum of the rows' values, for each of the batch's images."""
        sums = self.by_run(values * self.weights)
        return sums.new_zeros(images).index_add_(0, self.images[:: self.draws], sums)

    def by_run(self, values: Tensor) -> Tensor:
        """The sum of the rows' values, for each run of `draws` rows."""
        return values if self.draws == 1 else values.view(-1, self.draws).sum(1)

    def select(self, rows: Tensor) -> "AnswerSample":
        """The rows that a boolean mask marks, of a sample in which each row counts once."""
        truth = None if self.truth is None else self.truth[rows]
        return AnswerSample(replace(self.output, member_logits=None).select(rows), truth, self.images[rows])
