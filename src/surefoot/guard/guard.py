"""`Guard`: a model with its calibration and thresholds, ready for new images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.devices import choose_device, full_precision
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import Batch, Preprocess
from surefoot.core.pipeline import Pipeline
from surefoot.core.process import library_call
from surefoot.core.storage import AnyPath, write_whole
from surefoot.data.saved.logits import Kind
from surefoot.guard import contents, drift, running, weights
from surefoot.guard.folder import IN_A_RUN, MANIFEST, Commit, DamagedGuard, errors_as_damage
from surefoot.guard.inputs import Axes, Opened, Reader
from surefoot.guard.locks import lock_of
from surefoot.guard.manifest import Manifest
from surefoot.guard.saved_inputs import SavedReader
from surefoot.guard.unreadable import Unreadable, answer_each, with_placeholders
from surefoot.plugins import load_plugins
from surefoot.predictors.recording.recordings import Recordings
from surefoot.tasks.answers import Answers
from surefoot.tasks.deciders import Decider
from surefoot.tasks.postprocessor import Origin, Postprocessor


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """A model that answers where it is sure, and refers the rest to a person.

    Every run makes one. Get it from `results.guard` or `Guard.load(run)`, and call it on new images. Do not construct
    it yourself. Threads may share a guard.

    Attributes:
        manifest: The content of guard.json: the method, the promise, the architecture and the preprocessing.
        postprocessor: The task's part, which turns predictions into answers.
        pipeline: The networks and the fitted stages. The last stage accepts or refers each answer.
        baseline: Quantiles of each drift signal on the calibration images, which `survey` compares new images with.
        device: Where the networks run. Answers always come back on the CPU.

    Example:
        A guard from `score` has no network, so it takes the model's outputs in place of images.

        >>> import torch, surefoot
        >>> truth = torch.arange(600) % 3
        >>> logits = 4 * torch.eye(3)[truth] + torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> guard = surefoot.score(logits, truth, methods="vanilla").guard
        >>> answers = guard(torch.tensor([[6.0, 0.0, 0.0], [0.0, 0.0, 6.0]]))
        >>> answers.label.tolist(), answers.accepted.tolist()
        ([0, 2], [True, True])
        >>> guard.survey(guard(logits)).drifted
        False
    """

    manifest: Manifest
    postprocessor: Postprocessor[Any]
    pipeline: Pipeline
    baseline: Mapping[str, Tensor]
    device: torch.device
    _recordings: Recordings = field(default_factory=Recordings, init=False)

    def __post_init__(self) -> None:
        lock_of(self)  # registers the guard, so that a fork waits until it is idle

    @classmethod
    @library_call()
    def load(
        cls,
        folder: AnyPath,
        model: Callable[..., Any] | AnyPath | None = None,
        device: str = "auto",
        plugins: AnyPath | Sequence[AnyPath] | None = None,
    ) -> Self:
        """Load a saved guard. No stored code is run, and nothing is downloaded.

        Args:
            folder: A run's folder, or the `guard` folder inside it.
            model: Your own architecture, as a module or "file.py:factory". The guard's weights are put into a copy of
                it. Leave it out for timm, torchvision, Hugging Face and ONNX models, which the guard builds itself.
            device: "auto", "cpu", "cuda", "cuda:1" or "mps".
            plugins: The Python files that register the guard's plug-ins, if it has any that are not registered yet.

        Returns:
            The guard, after a check that its networks give the outputs that they gave when it was saved.

        Raises:
            InputError: If the folder holds no guard or a damaged one, or if the architecture is missing or differs.

        Example:
            >>> guard = Guard.load("runs/audit", model="net.py:build", device="cpu")  # doctest: +SKIP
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
        """Answer a made-up input, so that stored tensors that do not fit their stage are found on loading."""
        shape = weights.small_shape(self.manifest.inputs.shape)
        try:
            if self.manifest.architecture is None:
                self.answer(
                    *SavedReader(self.manifest, self.postprocessor, self.device).made_up([8 for _ in shape[1:]])
                )
            else:
                self.answer(weights.probe_for(shape, self.device), [Origin("a made-up image", shape[1:])])
        except DamagedGuard:
            raise
        except InputError:  # the model or the task does not take that input, which says nothing about the stages
            pass
        return self

    def save(self, folder: AnyPath) -> None:
        """Write the guard to a folder, from which `Guard.load` reads it on any machine.

        Args:
            folder: A folder that is new, empty or holds a guard to replace. The guard inside a run is never replaced,
                because the run's report describes it.
        """
        path = Path(folder).expanduser()
        if path.name == IN_A_RUN and (path / MANIFEST).is_file() and (path.parent / "run.json").is_file():
            raise InputError(f"{path} is the guard of a run. Give another folder, or replace the run by results.save.")
        self.write(path, write_whole)

    def write(self, folder: Path, commit: Commit, spare: Sequence[Path] = ()) -> None:
        """Write the guard as part of a run. Users call `save`.

        Args:
            folder: The guard's folder.
            commit: Writes guard.json, which is the last step.
            spare: Folders of other guards. A file that one of them already holds is hard-linked, not copied.
        """
        with library_call(), lock_of(self), full_precision():
            manifest = self.manifest.model_copy(update={"id": self.id})
            contents.write(folder, manifest, self.pipeline, self.baseline, self.device, commit, spare)

    @property
    def id(self) -> str:
        """A short name, such as "g-3fa9c2d41b07", that tells this guard from any other. Its answers carry it.

        It is a digest of the weights, the fitted stages and the promise, so saving, copying and loading leave it alone.
        """
        if "_id" not in vars(self):  # the lock of `cached_property` could be held by another thread at a fork
            fitted = [(stage.name, stage.tensors) for stage in self.pipeline.stages]
            networks = [weights.parameter_checksums(predictor) for predictor in self.pipeline.predictors]
            content = digest(self.method, self.promise, self.classes, fitted, self.baseline, networks)
            vars(self)["_id"] = f"g-{content[:12]}"  # the letter keeps a spreadsheet from reading it as a number
        return vars(self)["_id"]

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names. An answer's `label` is a position in this tuple."""
        return self.postprocessor.task.classes

    @property
    def method(self) -> str:
        """The name of the method that gives the confidence, such as "vanilla+temperature"."""
        return self.manifest.method

    @property
    def promise(self) -> str:
        """What is guaranteed about the accepted answers, in words."""
        return self.manifest.promise

    @property
    def preprocess(self) -> Preprocess:
        """How images are resized, cropped and normalised. The guard does all of that itself."""
        return self.manifest.inputs.preprocess

    def __repr__(self) -> str:
        architecture = self.manifest.architecture
        return f"<Guard of {architecture.title if architecture else 'saved outputs'}: {self.method}>"

    @library_call()
    def __call__(
        self,
        images: Any,
        *,
        normalised: bool | None = None,
        kind: Kind | None = None,
        axes: Axes | None = None,
        with_images: Any = None,
    ) -> Answers:
        """Predict on some images, and decide which answers to accept.

        An input that cannot be read, or on which the model gives NaN, keeps its place and is referred with the reason
        "unreadable".

        Args:
            images: A file, a folder, a file's bytes, an open binary file, a PIL image, a tensor or an array, or a list
                of those. A tensor or array is one image or a batch, with its channels first or last, in RGB, as uint8
                or as floats in [0, 1]. A guard from `score` takes the model's outputs instead, such as (N, classes)
                logits or a file of them.
            normalised: True for tensors that you have normalised yourself. By default they are taken as normalised only
                if the audit's Dataset normalised its own.
            kind: For a guard from `score`, "logits" or "probabilities". By default, what the run's outputs were.
            axes: The order of a volume's axes, in the tensor and in the maps that come back: "xyz" as in nibabel, or
                "zyx". The maps of files are "zyx" by default.
            with_images: For a guard from `score` that has a second opinion, the images that the outputs are for, in any
                form that `score` takes as `images`. It is not needed if the rows' names are the images' paths.

        Returns:
            `Labels` for a classifier, `Masks` for a segmenter or `Boxes` for a detector, with one entry an image.

        Raises:
            InputError: If not one of the inputs can be answered.

        Example:
            >>> answers = guard(["cat.jpg", "dog.jpg"])  # doctest: +SKIP
            >>> answers.name, answers.confidence, answers.accepted  # doctest: +SKIP
        """
        parts = list(self.stream(images, normalised=normalised, kind=kind, axes=axes, with_images=with_images))
        return type(parts[0]).joined(parts)

    def stream(
        self,
        images: Any,
        *,
        normalised: bool | None = None,
        kind: Kind | None = None,
        axes: Axes | None = None,
        with_images: Any = None,
    ) -> Iterator[Answers]:
        """Yield the answers of a call to the guard in order, a batch at a time, so that memory use stays flat.

        Args:
            images: The inputs, as for a call to the guard.
            normalised: Whether you have normalised the tensors yourself.
            kind: For a guard from `score`, "logits" or "probabilities".
            axes: The order of a volume's axes, "xyz" or "zyx".
            with_images: For a guard from `score` that has a second opinion, the images that the outputs are for.

        Example:
            >>> referred = sum(int((~part.accepted).sum()) for part in guard.stream("photos/"))  # doctest: +SKIP
        """
        takes_volumes = self.manifest.architecture and len(self.manifest.inputs.shape) == 4
        if axes is not None and not (takes_volumes and axes in ("xyz", "zyx")):
            raise InputError('axes is "xyz" or "zyx", and only for a guard whose model takes volumes.')
        return self.answer_all(self.open(images, normalised, kind, axes, with_images), transposed=axes == "xyz")

    @library_call()
    def survey(self, answers: Answers | Iterable[Answers]) -> drift.Survey:
        """Estimate the accuracy of some answers without their labels, and test their images for drift.

        For a classifier it also estimates the mix of classes, and tests whether that has moved.

        Args:
            answers: What this guard returned, or what its `stream` yields. The drift test needs 10 images.

        Returns:
            A `Survey`, which prints as a sentence or two.

        Example:
            >>> print(guard.survey(guard.stream("photos/")))  # doctest: +SKIP
        """
        parts, decider = [answers] if isinstance(answers, Answers) else answers, self.pipeline.stages[-1]
        assert isinstance(decider, Decider)
        answered = (part.readable() for part in parts if len(part.errors) < len(part))
        screening, correctness = (
            self.postprocessor.task.profile.screening,
            decider.on(torch.device("cpu")).estimated_correctness,
        )
        positive = self.classes[screening.positive] if screening else ""
        return drift.survey(answered, self.baseline, self.postprocessor.quality, correctness, positive)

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
        """Write the guard for a runtime without surefoot or torch. Name either `onnx` or `json`.

        Args:
            onnx: The ONNX file to write. The graph takes (N, channels, height, width) float32 images in [0, 1], and its
                outputs are named as the fields of the guard's answers. That of a guard from `score` takes the model's
                outputs instead.
            json: For a detector, the file to write its calibration and thresholds to.
            size: Fixes the graph's input size where the preprocessing fixes none: one side, or (height, width).
                Without it, a segmenter's graph takes any size if its network does.
            check: Images on which to compare the graph with the guard, besides the made-up ones that are always used.
            overwrite: Replace the file even if it was edited or holds another guard.

        Returns:
            A sentence or two on what was written.

        Example:
            >>> print(guard.export("guard.onnx", check="photos/"))  # doctest: +SKIP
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
        self,
        images: Any,
        normalised: bool | None = None,
        kind: Kind | None = None,
        axes: Axes | None = None,
        with_images: Any = None,
    ) -> Opened:
        """Find and count the inputs without reading them yet. It is the first half of `stream`.

        Args:
            images: The inputs, as for a call to the guard.
            normalised: Whether you have normalised the tensors yourself.
            kind: For a guard from `score`, "logits" or "probabilities".
            axes: The order of a volume's axes, "xyz" or "zyx".
            with_images: For a guard from `score` that has a second opinion, the images that the outputs are for.
        """
        if with_images is not None and (self.manifest.architecture or not self.manifest.encoder):
            raise InputError("Only a guard from score with a second opinion takes --images beside its outputs.")
        if self.manifest.architecture is None:
            return SavedReader(self.manifest, self.postprocessor, self.device, kind, with_images).outputs(images)
        if kind is not None:
            raise InputError("This guard has a model, so it takes images. Leave kind out: it is for saved outputs.")
        return replace(self.reader, axes=axes).images(images, normalised)

    def answer_all(self, opened: Opened, transposed: bool = False) -> Iterator[Answers]:
        """Yield answers a batch at a time, and apart for each unreadable input. It is the second half of `stream`.

        Args:
            opened: What `open` returned.
            transposed: Reverse the axes of volumes' maps, from "zyx" to "xyz".
        """

        def answer(batch: Batch, origins: Sequence[Origin]) -> Answers:
            answers = self.answer(batch, origins)
            if opened.blurs_novelty and "novelty" in answers.signals:
                unknown = torch.full((len(answers),), torch.nan)
                answers = replace(answers, signals={**answers.signals, "novelty": unknown})
            return answers.transposed() if transposed else answers

        batches = ([part] if isinstance(part, Unreadable) else answer_each(answer, *part) for part in opened.batches)
        return with_placeholders(part for parts in batches for part in parts)

    def answer(self, batch: Batch, origins: Sequence[Origin]) -> Answers:
        """Answer one batch that is already decoded, resized and on the guard's device.

        Args:
            batch: Unnormalised images, or saved outputs.
            origins: Each image's file and its size before resizing.
        """
        decider, architecture = self.pipeline.stages[-1], self.manifest.architecture
        arguments = architecture.wrapper_arguments if architecture else {}
        recordings = None if self.manifest.is_sampled else self._recordings  # a record does not read the images' seeds
        # Tensors from inference mode would refuse the caller's changes, so the answers are made outside it.
        with (
            library_call(),
            lock_of(self),
            full_precision(),
            torch.no_grad(),
            errors_as_damage(f"The guard's stage '{decider.name}'"),
        ):
            answers = running.answer(self.pipeline, self.postprocessor, batch, origins, arguments, recordings)
            now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            return replace(answers, guard_id=self.id, time=[now] * len(answers))

    @property
    def reader(self) -> Reader:
        """Turns files, PIL images and tensors into batches for this guard's networks."""
        return Reader(self.manifest, self.postprocessor, self.device)


def load_without_networks(folder: Path, plugins: AnyPath | Sequence[AnyPath] | None) -> Guard:
    """Load a guard only to judge answers that it gave earlier. That does not take the user's architecture."""
    load_plugins(plugins)
    if not (stored := contents.read_without_networks(folder)):
        return Guard.load(folder)
    guard = Guard(*stored, torch.device("cpu"))
    vars(guard)["_id"] = guard.manifest.id
    return guard
