"""All that differs between tasks once a guard is deployed: what it is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from surefoot.core.devices import to_cpu
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch, ImageSet
from surefoot.core.predictions import Decision, Predictions
from surefoot.core.probabilities import ProbabilityCheck
from surefoot.core.task import Task
from surefoot.data.files import find_images
from surefoot.data.image_sets import set_of_files
from surefoot.data.saved.logits import Kind
from surefoot.data.sources import open_images
from surefoot.models.loaded import LoadedModel
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_model
from surefoot.tasks.answers import Answers

OwnTask = TypeVar("OwnTask", bound=Task)
MapWriter = Callable[[Answers], None]
# Runs all stages but the last on a batch. It returns their output, and the signals of the drift test.
Run = Callable[[Batch], tuple[Predictions, dict[str, Tensor]]]


class Origin(NamedTuple):
    """Where an input came from."""

    file: str
    size: tuple[int, ...] | None = None  # before any resizing; None beside saved outputs


@dataclass(frozen=True)
class Postprocessor(ABC, Generic[OwnTask]):
    task: OwnTask
    reading: Mapping[str, Any] = field(default_factory=dict)  # how the run read its saved outputs

    quality: ClassVar[str]  # what the mean calibrated confidence estimates
    wrappers: ClassVar[tuple[type[nn.Module], ...]]  # all that `Model.wrap` may be made of
    exports_graph: ClassVar[bool] = True
    sensitive_to_size: ClassVar[bool] = False  # an image of another size would be misread, not just larger
    blank: ClassVar[Any] = None  # the saved output for an image that a member's file leaves out, if it may

    @property
    def portable_task(self) -> OwnTask:
        """Without the settings that name the user's files."""
        return self.task

    def open_source(self, options: ModelOptions, given: Any) -> LoadedModel:
        return load_model(options, given)

    def open_images(self, path: Path) -> ImageSet:
        """Every image below a folder, at any depth. Any other path is read as an audit would read it."""
        if path.is_dir() and (images := find_images(path)):
            return set_of_files(path, path, images)
        return self.open_set(path)

    def open_set(self, path: Path) -> ImageSet:
        return open_images(path, labelled=False)

    @abstractmethod
    def open_outputs(self, source: Any, kind: Kind | None, dimensions: int) -> ImageSet:
        """Saved outputs, in a file or in memory, in the guard's class numbers. A mask has so many `dimensions`."""

    def output_files(self, folder: Path) -> list[Path]:
        """The files of saved outputs that lie directly in a folder, where the task has a file for each image."""
        return []

    def check_outputs(self, saved: ImageSet) -> None:
        """Refuse saved outputs that could be read, but to which the guard's thresholds do not apply."""

    def files_of(self, saved: ImageSet, among_others: bool) -> list[str]:
        """What the answers call each image of these outputs."""
        return [f"{saved.name}/{name}" if among_others else name for name in saved.ids]

    @abstractmethod
    def signals(self, output: Predictions, images: int) -> dict[str, Tensor]:
        """One number an image each, for the drift test."""

    @abstractmethod
    def answers(
        self, output: Predictions, decider: Estimator, shown: Sequence[int], origins: Sequence[Origin]
    ) -> Answers:
        """From the output of all stages but the last, on images that the network was `shown` at this size."""

    def answer(
        self,
        run: Run,
        batch: Batch,
        decider: Estimator,
        origins: Sequence[Origin],
        wrapper_arguments: Mapping[str, Any],
    ) -> Answers:
        """A batch's answers. `wrapper_arguments` are those that the guard stores for its network's wrapper."""
        output, signals = run(batch)
        shown = () if batch.images is None else batch.images.shape[2:]
        return replace(self.answers(output, decider, shown, origins), signals=to_cpu(signals))

    def graph_outputs(self, output: Predictions, decider: Estimator, shown: Sequence[int]) -> dict[str, Tensor]:
        """What an exported graph gives, named as the fields of the answers."""
        decision = decide(decider, output)
        found = common_fields(decision) | {"probs": output.logits.softmax(1), "prediction_set": decision.prediction_set}
        return {name: each for name, each in (found | {"novelty": output.novelty}).items() if each is not None}

    def calibration_table(self, stages: Sequence[Estimator]) -> dict[str, Any]:
        """All that the stages do, as JSON."""
        raise InputError(f"--json is for detectors, and this guard is for {self.task.profile.task}. Use --onnx FILE.")

    def map_writer(self, folder: Path, files: Sequence[str], method: str, overwrite: bool = False) -> MapWriter:
        raise InputError(f"--maps is for segmenters, and this guard is for {self.task.profile.task}. Leave it out.")

    def kind_of(self, values: Any, stated: Kind | None) -> Kind:
        """An array is what the run's outputs were, unless the caller says otherwise. It is never guessed."""
        kind = stated or self.reading.get("kind", "logits")
        rows = values[:, None] if values.dim() < 2 else values.movedim(1, -1)
        if stated is None and kind == "logits" and (check := ProbabilityCheck()).update(rows, alone=True):
            raise InputError(
                f"These values {check.evidence}, as probabilities do, but the guard was made from logits. "
                'Say which they are: kind="probabilities" or kind="logits".'
            )
        return kind


def decide(decider: Estimator, output: Predictions) -> Decision:
    decision = decider(output).decision
    assert decision is not None
    return decision


def common_fields(decision: Decision) -> dict[str, Tensor]:
    """The part that the answers of every task have."""
    return {name: getattr(decision, name) for name in ("label", "confidence", "accepted", "unfamiliar")}


def as_numbers(values: Any) -> Tensor:
    try:
        if isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
            return torch.stack([as_numbers(each) for each in values])
        return torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"This guard has no model, so it takes the model's outputs: an array of numbers, or a file ({error})."
        ) from error
