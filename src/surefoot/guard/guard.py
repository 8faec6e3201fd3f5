"""A model with its calibration and thresholds, ready for new images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from threading import Lock
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from surefoot.core.devices import choose_device, fetched, full_precision
from surefoot.core.errors import InputError, some
from surefoot.core.images import Batch, Preprocess
from surefoot.core.pipeline import Pipeline
from surefoot.core.storage import AnyPath, write_whole
from surefoot.data.saved.logits import Kind
from surefoot.guard import contents, drift
from surefoot.guard.folder import Commit
from surefoot.guard.inputs import Opened, Reader
from surefoot.guard.manifest import Manifest
from surefoot.guard.saved_inputs import SavedReader
from surefoot.guard.tensor_inputs import Axes
from surefoot.posthoc.deciding.decider import Decider
from surefoot.tasks.answers import Answers
from surefoot.tasks.serving import Origin, Serving

# A network's features are caught by a hook, so the threads that share a guard take turns.
_LOCKS: "WeakKeyDictionary[Guard, Lock]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """Answers where it is sure, and refers the rest. Every run leaves one: `Guard.load(run)`, or `results.guard`."""

    manifest: Manifest
    serving: Serving[Any]
    pipeline: Pipeline  # its last stage decides
    baseline: Mapping[str, Tensor]  # what the calibration images looked like, for the drift test
    device: torch.device

    @classmethod
    def load(cls, folder: AnyPath, model: Callable[..., Any] | AnyPath | None = None, device: str = "auto") -> Self:
        """From a run, or its guard folder. No code in it is run, and nothing is downloaded.

        `model` is your own architecture again, as a module or "file.py:factory". The guard's weights go into a copy.
        """
        chosen = choose_device(device)
        with torch.inference_mode(False), full_precision():  # the caller may be inside an evaluation loop
            return cls(*contents.read(Path(folder).expanduser(), model, chosen), chosen)

    def save(self, folder: AnyPath) -> None:
        """To a folder that is new, empty or a guard's."""
        self.write(Path(folder).expanduser(), write_whole)

    def write(self, folder: Path, commit: Commit) -> None:
        with full_precision():
            contents.write(folder, self.manifest, self.pipeline, self.baseline, self.device, commit)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.serving.task.classes

    @property
    def method(self) -> str:
        return self.manifest.method

    @property
    def promise(self) -> str:
        """What its accepted answers are held to, in words."""
        return self.manifest.promise

    @property
    def preprocess(self) -> Preprocess:
        return self.manifest.inputs.preprocess

    def __repr__(self) -> str:
        architecture = self.manifest.architecture
        return f"<Guard of {architecture.title if architecture else 'saved outputs'}: {self.method}>"

    def __call__(
        self, images: Any, *, normalised: bool | None = None, kind: Kind | None = None, axes: Axes | None = None
    ) -> Answers:
        """Answer for a tensor, a PIL image, a file, a folder, or a list of them.

        A tensor is (N, channels, height, width) in RGB: uint8, or floats in [0, 1]. For one that you normalised, say
        `normalised=True`. A guard from `score` takes the model's outputs instead, and `kind` says what they are.
        `axes` orders a volume's tensor and its maps: "xyz" as nibabel does, or "zyx", which is the default for files.
        """
        parts = list(self.stream(images, normalised=normalised, kind=kind, axes=axes))
        return type(parts[0]).joined(parts)

    def stream(
        self, images: Any, *, normalised: bool | None = None, kind: Kind | None = None, axes: Axes | None = None
    ) -> Iterator[Answers]:
        """The same answers in order, a batch at a time, so that memory stays flat."""
        takes_volumes = self.manifest.architecture and len(self.manifest.inputs.shape) == 4
        if axes is not None and not (takes_volumes and axes in ("xyz", "zyx")):
            raise InputError('axes is "xyz" or "zyx", and only for a guard whose model takes volumes.')
        answers = starmap(self.answer, self.open(images, normalised, kind, axes).batches)
        return map(Answers.transposed, answers) if axes == "xyz" else answers

    def survey(self, answers: Answers | Iterable[Answers]) -> drift.Survey:
        """Estimate the accuracy of these answers without labels, and test their images for drift."""
        parts, decider = [answers] if isinstance(answers, Answers) else answers, self.pipeline.stages[-1]
        assert isinstance(decider, Decider)
        return drift.survey(parts, self.baseline, self.serving.quality, decider.on(torch.device("cpu")).credit)

    def export(
        self, onnx: AnyPath | None = None, *, json: AnyPath | None = None, size: Any = None, check: Any = None
    ) -> str:
        """Write a classifier or segmenter as one ONNX file, or a detector's calibration and thresholds as JSON.

        `size` is the graph's input, where the preprocessing fixes none. `check` is images to compare it on.
        It returns what was written, in words.
        """
        from surefoot.guard import export

        if (onnx is None) == (json is None):
            raise InputError("Name one file to write: --onnx FILE, or for a detector, --json FILE.")
        if onnx is not None:
            takes = export.write_onnx(self, Path(onnx).expanduser(), size, check)
            return f"Wrote {onnx}. In onnxruntime it agrees with the guard.\nIt takes {takes}."
        assert json is not None
        export.write_json(self, Path(json).expanduser())
        return f"Wrote {json}."

    def open(
        self, images: Any, normalised: bool | None = None, kind: Kind | None = None, axes: Axes | None = None
    ) -> Opened:
        """Find and check the inputs, before any is answered."""
        if self.manifest.architecture is None:
            return SavedReader(self.manifest, self.serving, self.device).outputs(images, kind)
        if kind is not None:
            raise InputError("This guard has a model, so it takes images. Leave kind out: it is for saved outputs.")
        return replace(self.reader, axes=axes).images(images, normalised)

    def answer(self, batch: Batch, origins: Sequence[Origin]) -> Answers:
        shared: dict[Any, Any] = {}
        with _LOCKS.setdefault(self, Lock()), full_precision(), torch.inference_mode():
            output = self._undecided(batch, shared)
            if output.logits.numel() and not output.logits.amax() < torch.inf:
                raise InputError(f"The model gives NaN or infinity on one of {some(each.file for each in origins)}.")
            signals = drift.signals_of(self.serving, self._undecided.uncalibrated(batch, shared), output, len(batch))
        shown = () if batch.images is None else batch.images.shape[2:]
        with torch.no_grad():  # tensors from inference mode would refuse the caller's changes
            answers = self.serving.answers(output, self.pipeline.stages[-1], shown, origins)
            return replace(answers, signals=fetched(signals))

    @cached_property
    def _undecided(self) -> Pipeline:
        return replace(self.pipeline, stages=self.pipeline.stages[:-1])

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.manifest, self.serving, self.device)
