"""The contract for opening a task's data, models and saved outputs, and the helpers that its readers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.core.probabilities import ProbabilityCheck
from surefoot.core.task import Task
from surefoot.data.files import Split
from surefoot.data.saved.logits import Kind
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import input_size
from surefoot.models.registry import load_model

_BLANK_SIZES = (128, 128), (224, 224)  # the second is for the many classifiers that take only that


@dataclass(frozen=True)
class Saved:
    """A model's saved outputs, opened. They are in `images.outputs`."""

    task: Task
    images: ImageSet
    notes: tuple[str, ...] = ()
    reading: Mapping[str, Any] = field(default_factory=dict)  # JSON that lets a guard read new outputs in the same way


class TaskLoader(ABC):
    """Opens one task's data, models and saved outputs. A run makes one, and uses it for all its sets."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]] = Options

    def __init__(self, options: Mapping[str, Any], is_stated: bool = False) -> None:
        """Check `options`, which is the user's [task] table. `is_stated` says that the user named the task."""
        self.is_stated = is_stated
        self.options = self.options_type.parse(dict(options), self.name)
        self.notes: list[str] = []  # for the report, on how the data was read

    @classmethod
    @abstractmethod
    def recognises_saved(cls, predictions: Any, truth: Any) -> bool:
        """Say whether these saved outputs are this task's."""

    @abstractmethod
    def open_saved(self, members: Sequence[Any], truth: Any, labelled: bool, like: Saved | None = None) -> Saved:
        """Open saved outputs.

        Args:
            members: A file, folder or array for each member of an ensemble, or just one.
            truth: The targets, if they are not stored with the outputs.
            labelled: Whether targets are needed.
            like: The test set, if this is a validation or out-of-distribution set that goes with it.
        """

    @classmethod
    @abstractmethod
    def recognises(cls, model: ModelOptions, module: nn.Module | None, data: Any) -> bool:
        """Say whether this model, with this path or Dataset, calls for this task."""

    @abstractmethod
    def open_data(self, source: Any, split: Split, labelled: bool) -> ImageSet:
        """Open a path or a Dataset. `split` chooses where a path holds several."""

    @abstractmethod
    def open_model(self, options: ModelOptions, module: nn.Module | None, data: ImageSet, to_train: bool) -> Model:
        """Open the model. If `to_train`, `data` is the training set, and `Model.fresh` uses its classes."""

    def open_frozen(
        self, options: ModelOptions, module: nn.Module | None, test: ImageSet, train: ImageSet | None
    ) -> Model:
        """Open a model that the run does not train. A task overrides this if it can put a head on a bare backbone."""
        if options.prompts or options.probe:
            flag = "--prompt" if options.prompts else "--probe"
            raise InputError(f"{flag} is for classifiers that give an image one class, and this run is of {self.name}.")
        return self.open_model(options, module, test, to_train=False)

    @abstractmethod
    def align(self, images: ImageSet, model: Model) -> ImageSet:
        """Return the set with its targets in the model's class numbers, and the best names that either has for them."""

    @abstractmethod
    def task(self, classes: tuple[str, ...]) -> Task:
        """Make the task for these classes, with the user's options."""

    def without_classes(self, images: ImageSet, unknown: Sequence[str], strict: bool) -> tuple[ImageSet, ImageSet]:
        """Split off the images of the `unknown` classes. Return the other images, and then those without their labels.

        If `strict`, each of the unknown classes must be a class of this set.
        """
        raise InputError(f"data.unknown holds whole images out by their class, which {self.name} does not allow.")


def saved_paths(members: Sequence[Any]) -> list[Path]:
    """Return each member's path. It is an error if some members are in memory."""
    if not all(isinstance(member, str | PathLike) for member in members):
        raise InputError("These outputs are in memory, and the others are in files. Save them all in the same way.")
    return [Path(member).expanduser() for member in members]


def output_for_blank_image(options: ModelOptions, module: nn.Module | None) -> Any:
    """Return what a copy of the model gives for a blank image, or None if it cannot be opened or run.

    The output tells the task where the data cannot: data in no known layout, or with several kinds of truth.
    """
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():  # the user's code may raise anything
        loaded = load_model(options, module)
        network = loaded.module.eval()
        stated = options.shape or (loaded.preprocess and input_size(loaded.preprocess))
        for size, channels in product(
            [stated] if stated else _BLANK_SIZES, [options.channels] if options.channels else [3, 1]
        ):
            with suppress(Exception):
                return network(torch.zeros(1, channels, *size))
    return None


def as_numbers(values: Any) -> Tensor:
    """Turn outputs that a guard is given in memory into one tensor."""
    try:
        if isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
            return torch.stack([as_numbers(each) for each in values])
        return torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"This guard has no model, so it takes the model's outputs: an array of numbers, or a file ({error})."
        ) from error


def kind_for_guard(values: Tensor, stated: Kind | None, reading: Mapping[str, Any]) -> Kind:
    """Say whether a guard's (N, classes, *spatial) input is logits or probabilities.

    It is whatever the run's outputs were, unless the caller states otherwise. A few rows are too little to guess from.
    """
    kind = stated or reading.get("kind", "logits")
    rows = values[:, None] if values.dim() < 2 else values.movedim(1, -1)
    if stated is None and kind == "logits" and (check := ProbabilityCheck()).update(rows, alone=True):
        raise InputError(
            f"These values {check.evidence}, as probabilities do, but the guard was made from logits. "
            'Say which they are: kind="probabilities" or kind="logits".'
        )
    return kind
