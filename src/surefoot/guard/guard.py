"""A model with its calibration and thresholds, ready for new images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.devices import choose_device, full_precision
from surefoot.core.errors import InputError, some
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch, Preprocess
from surefoot.core.pipeline import Pipeline, apply_stages
from surefoot.core.predictions import Predictions
from surefoot.core.process import library_call
from surefoot.core.storage import AnyPath, write_whole
from surefoot.data.saved.logits import Kind
from surefoot.guard import contents, drift, weights
from surefoot.guard.folder import IN_A_RUN, MANIFEST, Commit, DamagedGuard, errors_as_damage
from surefoot.guard.inputs import Opened, Reader
from surefoot.guard.locks import lock_of
from surefoot.guard.manifest import Manifest
from surefoot.guard.saved_inputs import SavedReader
from surefoot.guard.tensor_inputs import Axes
from surefoot.guard.unreadable import Unreadable, answer_each, with_placeholders
from surefoot.plugins import load_plugins
from surefoot.tasks.answers import Answers
from surefoot.tasks.deciders import Decider
from surefoot.tasks.postprocessor import Origin, Postprocessor


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """Answers where it is sure, and refers the rest. Every run leaves one: `Guard.load(run)`, or `results.guard`."""

    manifest: Manifest
    postprocessor: Postprocessor[Any]
    pipeline: Pipeline  # its last stage decides
    baseline: Mapping[str, Tensor]  # what the calibration images looked like, for the drift test
    device: torch.device

    def __post_init__(self) -> None:
        lock_of(self)  # from here on, a fork takes care of this guard

    @classmethod
    @library_call()
    def load(
        cls,
        folder: AnyPath,
        model: Callable[..., Any] | AnyPath | None = None,
        device: str = "auto",
        plugins: AnyPath | Sequence[AnyPath] | None = None,
    ) -> Self:
        """From a run, or its guard folder. No code in it is run, and nothing is downloaded.

        Args:
            folder: The run's folder, or its guard's.
            model: Your own architecture again, as a module or "file.py:factory". The guard's weights go into a copy.
            device: "auto", "cpu", "cuda", "cuda:1" or "mps".
            plugins: The Python files that register the guard's plug-ins, if it has any that are not registered yet.
        """
        load_plugins(plugins)
        chosen = choose_device(device)
        with torch.inference_mode(False), full_precision():  # the caller may be inside an evaluation loop
            return cls(*contents.read(Path(folder).expanduser(), model, chosen), chosen)._smoke_tested()

    @library_call()
    def check_loads(self, factory: str | None = None) -> None:
        """Build the guard again from what `save` stores, and raise the InputError that `load` would.

        Args:
            factory: The "file.py:factory" of your own architecture. Without one, the guard's own module is used.
        """
        with torch.inference_mode(False), full_precision():
            stored = contents.reload(self.manifest, self.pipeline, self.baseline, self.device, factory)
            type(self)(*stored, self.device)._smoke_tested()

    def _smoke_tested(self) -> Self:
        """Answer for a made-up input, so that stored tensors that do not fit their stage are found at once."""
        shape = weights.small_shape(self.manifest.inputs.shape)
        try:
            if self.manifest.architecture is None:
                self.answer(*SavedReader(self.manifest, self.postprocessor, self.device).made_up(shape[1:]))
            else:
                self.answer(weights.probe_for(shape, self.device), [Origin("a made-up image", shape[1:])])
        except DamagedGuard:
            raise
        except InputError:  # the model or the task does not take that input, which says nothing about the stages
            pass
        return self

    def save(self, folder: AnyPath) -> None:
        """To a folder that is new, empty or a guard's. A run's own guard is refused, since its report describes it."""
        path = Path(folder).expanduser()
        if path.name == IN_A_RUN and (path / MANIFEST).is_file() and (path.parent / "run.json").is_file():
            raise InputError(f"{path} is the guard of a run. Give another folder, or replace the run by results.save.")
        self.write(path, write_whole)

    def write(self, folder: Path, commit: Commit, spare: Sequence[Path] = ()) -> None:
        """`commit` writes guard.json. Files that one of the `spare` guards holds already are linked, not copied."""
        with library_call(), lock_of(self), full_precision():
            contents.write(folder, self.manifest, self.pipeline, self.baseline, self.device, commit, spare)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.postprocessor.task.classes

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

    @library_call()
    def __call__(
        self, images: Any, *, normalised: bool | None = None, kind: Kind | None = None, axes: Axes | None = None
    ) -> Answers:
        """Answer for a tensor, a PIL image, a file, a folder, or a list of them.

        A tensor is (N, channels, height, width) in RGB: uint8, or floats in [0, 1]. For one that you normalised, say
        `normalised=True`. A guard from `score` takes the model's outputs instead, and `kind` says what they are.
        `axes` orders a volume's tensor and its maps: "xyz" as nibabel does, or "zyx", which is the default for files.

        An input that cannot be read, or on which the model gives NaN, is referred with the reason "unreadable". If that
        goes for every input, it raises an InputError.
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
        return self.answer_all(self.open(images, normalised, kind, axes), transposed=axes == "xyz")

    @library_call()
    def survey(self, answers: Answers | Iterable[Answers]) -> drift.Survey:
        """Estimate the accuracy of these answers without labels, and test their images for drift."""
        parts, decider = [answers] if isinstance(answers, Answers) else answers, self.pipeline.stages[-1]
        assert isinstance(decider, Decider)
        answered = (part.readable() for part in parts if len(part.errors) < len(part))
        return drift.survey(
            answered, self.baseline, self.postprocessor.quality, decider.on(torch.device("cpu")).estimated_correctness
        )

    @library_call()
    def export(
        self,
        onnx: AnyPath | None = None,
        *,
        json: AnyPath | None = None,
        size: Any = None,
        check: Any = None,
        overwrite: bool = False,
    ) -> str:
        """Write the guard for another runtime, and return what was written, in words.

        Args:
            onnx: For a classifier or segmenter, the ONNX file to write.
            json: For a detector, the file to write its calibration and thresholds to.
            size: The graph's input, where the preprocessing fixes none.
            check: Images to compare the graph with the guard on.
            overwrite: Replace a file that was edited, or that holds another guard.
        """
        from surefoot.guard import export

        if (onnx is None) == (json is None):
            raise InputError("Name one file to write: --onnx FILE, or for a detector, --json FILE.")
        if onnx is not None:
            takes = export.write_onnx(self, Path(onnx).expanduser(), size, check, overwrite)
            return f"Wrote {onnx}. In onnxruntime it agrees with the guard.\nIt takes {takes}."
        assert json is not None
        export.write_json(self, Path(json).expanduser(), overwrite)
        return f"Wrote {json}."

    @library_call()
    def open(
        self, images: Any, normalised: bool | None = None, kind: Kind | None = None, axes: Axes | None = None
    ) -> Opened:
        """Find the inputs. Each image is read only when its turn comes."""
        if self.manifest.architecture is None:
            return SavedReader(self.manifest, self.postprocessor, self.device, kind).outputs(images)
        if kind is not None:
            raise InputError("This guard has a model, so it takes images. Leave kind out: it is for saved outputs.")
        return replace(self.reader, axes=axes).images(images, normalised)

    def answer_all(self, opened: Opened, transposed: bool = False) -> Iterator[Answers]:
        """A batch at a time, with a part of its own for each input that cannot be answered."""

        def answer(batch: Batch, origins: Sequence[Origin]) -> Answers:
            answers = self.answer(batch, origins)
            return answers.transposed() if transposed else answers

        batches = ([part] if isinstance(part, Unreadable) else answer_each(answer, *part) for part in opened.batches)
        return with_placeholders(part for parts in batches for part in parts)

    def answer(self, batch: Batch, origins: Sequence[Origin]) -> Answers:
        decider, architecture = self.pipeline.stages[-1], self.manifest.architecture
        run, arguments = partial(self._run, origins=origins), architecture.wrapper_arguments if architecture else {}
        # Tensors from inference mode would refuse the caller's changes, so the answers are made outside it.
        with (
            library_call(),
            lock_of(self),
            full_precision(),
            torch.no_grad(),
            errors_as_damage(f"The guard's stage '{decider.name}'"),
        ):
            return self.postprocessor.answer(run, batch, decider, origins, arguments)

    @torch.inference_mode()
    def _run(self, batch: Batch, origins: Sequence[Origin]) -> tuple[Predictions, dict[str, Tensor]]:
        """The output of all stages but the last, and the signals of the drift test."""
        uncalibrated = self.pipeline.uncalibrated(batch, {})
        output = apply_stages(self.pipeline.stages[:-1], uncalibrated, _apply_stored_stage)
        if not (_holds_numbers(uncalibrated.logits) and _holds_numbers(output.logits)):
            raise InputError(f"The model gives NaN or infinity on {some(each.file for each in origins)}.")
        return output, drift.signals_of(self.postprocessor, uncalibrated, output, len(batch))

    @property
    def reader(self) -> Reader:
        return Reader(self.manifest, self.postprocessor, self.device)


def _apply_stored_stage(stage: Estimator, output: Predictions) -> Predictions:
    """Apply a stage. If it fails, the error says that the guard is damaged and names the stage."""
    with errors_as_damage(f"The guard's stage '{stage.name}'"):
        return stage(output)


def _holds_numbers(logits: Tensor) -> bool:
    """A logit of minus infinity is a probability of 0, so only the highest of each answer must be finite."""
    return not logits.numel() or bool(logits.amax(1).isfinite().all())
