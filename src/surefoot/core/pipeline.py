"""From a batch to calibrated outputs: predictors, stages, and the pipeline that joins them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from surefoot.core.images import Batch

# What a network returns, before the task makes sense of it: a tensor, or a tuple, list or dict of tensors.
Raw = Any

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


@dataclass(frozen=True)
class Output:
    """A method's answer for a batch. A row is an image, or something found in one."""

    logits: Tensor  # (rows, classes, *spatial): log-probabilities, up to a constant for each row and position
    # Where a model gives only a class and a score (top-1 files, boxes): that class. `logits` is then (wrong, right).
    claimed: Tensor | None = None
    mutual_information: Tensor | None = None  # between passes or members, before any calibration
    extras: Mapping[str, Any] = field(default_factory=dict)  # the task's own, such as corners
    # (rows, *spatial): orders the answers in place of their confidence. Higher is more certain.
    score: Tensor | None = None
    novelty: Tensor | None = None  # from the gate: the log-odds that the input is unfamiliar
    # Each pass of each network apart, network by network, before any calibration.
    member_logits: Tensor | None = None  # (rows, members, classes, *spatial)
    features: Tensor | None = None  # (rows, members, width): what a classifier's head is given
    thumbnails: Tensor | None = None  # (rows, 49): a classifier's input, in grey and at 7×7
    spreads: Tensor | None = None  # (rows, layers, channels): of the first network's early layers, with dropout off
    full_size: bool = False  # maps that will be judged as they are, and not interpolated first
    decision: Decision | None = None  # from a guard's last stage


@dataclass(frozen=True)
class Rows:
    """What a stage is fitted on: flat rows of an Output, with the right answers."""

    logits: Tensor  # (rows, classes)
    labels: Tensor  # the column of `logits` that came true
    blocks: Tensor
    seeds: Tensor  # one a row, derived from its image's; where rows are too many, those with the lowest are kept
    claimed: Tensor | None = None
    grades: Tensor | None = None  # in [0, 1], where a claim can be right by degrees: a box's IoU
    member_logits: Tensor | None = None
    features: Tensor | None = None
    thumbnails: Tensor | None = None
    spreads: Tensor | None = None
    families: Tensor | None = None  # where some images were shifted: 0 for a clean one, else the number of its family
    # For each row, the `blocks_by_class` of its class in the whole held-out set, so that all folds treat a class alike.
    class_blocks: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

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

    def select(self, keep: Tensor) -> Self:
        """By a mask or by places. `index_select` copies whole rows, several times as quickly as indexing does."""
        places = keep.nonzero()[:, 0] if keep.dtype == torch.bool else keep
        columns = {name: column for name, column in vars(self).items() if column is not None}
        return replace(self, **{name: each.index_select(0, places.to(each.device)) for name, each in columns.items()})

    def sample(self, most: int) -> Self:
        """A uniform one: the rows with the lowest seeds."""
        return self.select(self.seeds.argsort()[:most])

    @property
    def output(self) -> Output:
        apart = Output(self.logits, self.claimed, member_logits=self.member_logits)
        return replace(apart, features=self.features, thumbnails=self.thumbnails, spreads=self.spreads)

    def after(self, stage: "Stage") -> Self:
        return replace(self, logits=stage(self.output).logits)


@dataclass(frozen=True, eq=False)
class Reference:
    """One network's features on familiar images, with the head that turns them into logits."""

    features: Tensor  # (images, width)
    labels: Tensor
    weight: Tensor  # (classes, width)
    bias: Tensor
    held_out: bool = False  # with no training images, these are the very rows that the stage is fitted on
    reveals_images: bool = False  # an image could be read back from its features
    part_of: "tuple[Reference, Tensor] | None" = None  # a larger one, and these images' places in it

    def select(self, places: Tensor) -> "Reference":
        features, labels = (each.index_select(0, places) for each in (self.features, self.labels))
        return replace(self, features=features, labels=labels, part_of=(self, places))


class Inapplicable(Exception):
    """A stage cannot serve these outputs. The message completes "The method cannot be used: ..."."""


class Predictor(Protocol):
    """A network, sampled in one way; or a file of saved outputs."""

    @property
    def key(self) -> str:
        """Changes whenever the outputs could."""

    @property
    def passes(self) -> int: ...

    def __call__(self, batch: Batch, shared: dict[Any, Any]) -> Iterable[Raw]:
        """The passes, a few at a time, so that they need not all be in memory: each tensor is (passes, N, ...).

        `shared` holds what predictors have left for each other about this batch.
        """


@dataclass(frozen=True)
class SavedMember:
    """A predictor that reads one model's saved outputs from the batch."""

    number: int
    passes = 1

    @property
    def key(self) -> str:
        return f"saved {self.number}"

    def __call__(self, batch: Batch, shared: dict[Any, Any]) -> Iterable[Raw]:
        assert batch.outputs is not None
        saved = batch.outputs[self.number]
        return [saved[None] if isinstance(saved, Tensor) else saved]


@dataclass(frozen=True)
class Stage(ABC):
    """A step fitted on held-out outputs. All of its state is in these fields, so that it can be stored."""

    name: ClassVar[str]
    tensors: Mapping[str, Tensor]
    summary: str = ""  # what was fitted, in a few words
    warning: str = ""

    @classmethod
    @abstractmethod
    def fit(cls, rows: Rows) -> "Stage": ...

    @abstractmethod
    def apply(self, output: Output) -> Output:
        """In pure torch. The stage's tensors are on the output's device."""

    def __call__(self, output: Output) -> Output:
        return self.on(output.logits.device).apply(output)

    def on(self, device: torch.device) -> Self:
        """With its tensors there. An output need not be where its network is: boxes are on the host."""
        if self._devices <= {device}:
            return self
        if device not in self._copies:
            self._copies[device] = replace(self, tensors={name: each.to(device) for name, each in self.tensors.items()})
        return self._copies[device]

    @cached_property
    def _devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.tensors.values()}

    @cached_property
    def _copies(self) -> dict[torch.device, Self]:
        return {}


@dataclass(frozen=True)
class Pipeline:
    """Everything that one method does to a batch."""

    predictors: tuple[Predictor, ...]
    merge: Callable[[Iterable[Raw], Batch], Output]
    stages: tuple[Stage, ...] = ()

    @property
    def sampling(self) -> tuple[str, ...]:
        """Equal for pipelines that differ only in their stages."""
        return tuple(predictor.key for predictor in self.predictors)

    def __call__(self, batch: Batch, shared: dict[Any, Any] | None = None) -> Output:
        """Pipelines that are handed the same `shared` for a batch do their common work once."""
        output = self.uncalibrated(batch, {} if shared is None else shared)
        for stage in self.stages:
            output = stage(output)
        return output

    def uncalibrated(self, batch: Batch, shared: dict[Any, Any]) -> Output:
        if self.sampling not in shared:
            passes = (raw for predictor in self.predictors for raw in predictor(batch, shared))
            shared[self.sampling] = self.merge(passes, batch)
        return shared[self.sampling]
