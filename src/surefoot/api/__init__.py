"""The verbs. Each turns its arguments into settings, runs the engine, and saves the run if asked to."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from surefoot.api.running import carry_out
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.output_file import OutputFile
from surefoot.core.storage import AnyPath
from surefoot.engine.findings import Findings
from surefoot.engine.progress import Progress
from surefoot.engine.run_folder import RunFolder
from surefoot.engine.runs import Run, run_model, run_saved
from surefoot.engine.settings import Settings
from surefoot.engine.splits import LABELLED_SETS
from surefoot.engine.study_file import nested, read_study
from surefoot.results import Results

Conditions = str | Sequence[str] | None
Misses = Mapping[Any, float] | Sequence[str] | float | None  # by class; a number is of all foreground, or all objects


def score(
    predictions: Any,
    truth: Any = None,
    *,
    ood: Any = None,
    validation: Any = None,
    validation_truth: Any = None,
    methods: str | Sequence[str] | None = None,
    kind: str | None = None,
    threshold: float | None = None,
    ood_share: float | None = None,
    max_error: float | None = None,
    max_miss: Misses = None,
    guard: str | None = None,
    bins: int = 15,
    seed: int = 0,
    fail_if: Conditions = None,
    out: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Results:
    """Judge a model's saved outputs, without the model.

    Args:
        predictions: A file or folder of outputs, several for an ensemble's members, or an array.
        truth: The labels, masks or boxes, unless they are saved with the outputs.
        ood: The same model's outputs on images of classes that it never learned, or a dict of named sets of them.
        validation: Outputs to fit calibrators on. Without them, the test set is cross-fitted.
        validation_truth: The labels of those.
        methods: The methods to compare, as in "vanilla,vanilla+temperature". By default the usual ones that apply.
        kind: "logits" or "probabilities", where the file does not say.
        threshold: The confidence from which the report calls an answer certain; by default 0.9.
        ood_share: The share of unknown images in the mix with the test set; by default 0.15.
        max_error: Promise that at most this share of accepted answers is wrong.
        max_miss: Promise that at most this share of a class is missed, as in {"defect": 0.05}. For masks and boxes,
            a number alone is of all foreground or all objects.
        guard: The method to deploy; by default the recommended one.
        bins: The number of bins of the calibration errors.
        seed: The seed of every random choice.
        fail_if: Conditions such as "ece>0.05". Those that hold are listed in the results' `failed`, as are promises
            that could not be certified. A run that fails leaves an earlier guard in `out` in place.
        out: The folder to save the run in. Finished work is kept there, and is not done again.
        settings: Any key of a study file, as in {"training.epochs": 5}.
        progress: Show the plan and the progress on standard error.
    """
    chosen = _settings(
        _given(methods=methods, threshold=threshold, ood_share=ood_share, bins=bins, seed=seed),
        _given("task.", kind=kind),
        _given("guard.", max_error=max_error, max_miss=max_miss, method=guard),
        settings,
    )
    held_out = None if validation is None else (_members(validation), validation_truth)
    test = _members(predictions), truth
    if len(test[0]) > 1 and not isinstance(ood, Mapping | None):
        ood = {_set_name(_members(ood)[0]): ood}  # one set, with a file for each member
    members = {name: _members(outputs) for name, outputs in (_named(ood) or {}).items()}
    return carry_out(partial(run_saved, chosen, test, held_out, members), fail_if, out, progress)


def audit(
    model: Callable[..., Any] | AnyPath,
    data: Any,
    *,
    weights: AnyPath | Sequence[AnyPath] | None = None,
    ood: Any = None,
    validation: Any = None,
    train: Any = None,
    shifted: Any = None,
    methods: str | Sequence[str] | None = None,
    shifts: Any = None,
    limit: int | None = None,
    shift_limit: int | None = None,
    classes: AnyPath | Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    resize: int | None = None,
    interpolation: str | None = None,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
    dropout: float | None = None,
    dropout_at: str | Sequence[str] | None = None,
    passes: int | None = None,
    threshold: float | None = None,
    ood_share: float | None = None,
    max_error: float | None = None,
    max_miss: Misses = None,
    guard: str | None = None,
    bins: int = 15,
    seed: int = 0,
    device: str = "auto",
    cluster: str | None = None,
    fail_if: Conditions = None,
    out: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """Judge a trained model on labelled images. The model is never changed.

    A set of images is a path or a torch Dataset. The arguments that are not listed here are as for `score`.

    Args:
        model: A module, or a name such as "timm:resnet18.a1_in1k" or "net.py:build".
        data: The labelled test images.
        weights: A checkpoint to load; several make an ensemble.
        ood: Images of classes that the model never learned: one set, a list, or a dict of named sets.
        validation: Images to fit and choose on. Without them, the test set is cross-fitted.
        train: Training images, for the finetuned methods.
        shifted: Labelled sets of really shifted images, given as `ood` is.
        shifts: "none", names and functions, or a dict of them with their strengths.
        limit: Use a random part of each set, of so many images.
        shift_limit: The number of test images to shift.
        classes: The model's class names in order, or a file of them.
        size: The network's input: a side, or height and width. Alone, it means no crop.
        resize: The shorter side, before a centre crop to `size`.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos".
        channels: 1 for grey and 3 for colour; by default what the model takes.
        mean: Subtracted from pixels in [0, 1]; one value, or one for each channel.
        std: Then divides them.
        bgr: The network takes blue first, as OpenCV gives it. `mean` and `std` are then in that order.
        dropout: The rate of inserted dropout; by default chosen on held-out images.
        dropout_at: "blocks", "late-blocks", "activations" or module names; by default chosen too.
        passes: The number of passes with dropout on; by default 20.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        cluster: "local", or the address of a Dask scheduler, to share the work out.
    """
    if isinstance(model, Mapping):
        raise InputError("The model is a checkpoint's tensors. Give the network, with weights=FILE or already loaded.")
    module: Any = model if callable(model) else None  # a detector may be a plain function
    chosen = _settings(
        _given("model.", name=model if module is None else None, weights=weights, classes=classes, bgr=bgr),
        _given("model.", size=size, resize=resize, interpolation=interpolation, channels=channels, mean=mean, std=std),
        _given("data.", test=data, validation=validation, train=train, ood=_named(ood), shifted=_named(shifted)),
        _given("data.", limit=limit, shift_limit=shift_limit),
        _given("dropout.", p=dropout, where=dropout_at, passes=passes),
        _given("training.", epochs=0),
        _given("guard.", max_error=max_error, max_miss=max_miss, method=guard),
        _given(methods=methods, shifts=shifts, threshold=threshold, ood_share=ood_share, bins=bins),
        _given(seed=seed, device=device, cluster=cluster),
        settings,
    )
    return carry_out(partial(run_model, chosen, module), fail_if, out, progress)


def study(
    file: AnyPath,
    *,
    data: AnyPath | None = None,
    reduced: bool = False,
    max_error: float | None = None,
    max_miss: Misses = None,
    guard: str | None = None,
    cluster: str | None = None,
    seed: int | None = None,
    fail_if: Conditions = None,
    out: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """Train networks and compare methods, as a study file says. The other arguments are as for `score`.

    Args:
        file: The study, in TOML.
        data: The folder that holds its sets of images.
        reduced: Apply the file's [reduced] table, which is a smaller recipe for a CPU.
        cluster: "local", or the address of a Dask scheduler, to share the work out.
        settings: Keys that override the file's, as in {"training.epochs": 5}.
    """
    overrides = {
        **(settings or {}),
        **_given("guard.", max_error=max_error, max_miss=max_miss, method=guard),
        **_given(cluster=cluster or None, seed=seed),
    }
    path, root = Path(file).expanduser(), None if data is None else Path(data).expanduser()

    def run(folder: RunFolder | None, shown: Progress) -> Run:
        return run_model(read_study(path, root, overrides, reduced), None, folder, shown)

    return carry_out(run, fail_if, out, progress)


def demo(
    *,
    max_error: float | None = None,
    max_miss: Misses = None,
    guard: str | None = None,
    seed: int | None = None,
    fail_if: Conditions = None,
    out: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """A small real study, on the part of Fashion-MNIST that ships with the package. The arguments are `study`'s."""
    file = Path(__file__).parents[1] / "demo_data" / "study.toml"
    promises: dict[str, Any] = {"max_error": max_error, "max_miss": max_miss, "guard": guard}
    return study(file, **promises, seed=seed, fail_if=fail_if, out=out, settings=settings, progress=progress)


def compare(runs: Sequence[AnyPath | Results], out: AnyPath, *, overwrite: bool = False) -> Path:
    """Write one HTML report of several runs, and return its path.

    Args:
        runs: Two or more runs, as folders or results.
        out: The HTML file to write. An unchanged comparison of the same runs is replaced.
        overwrite: Replace the file whatever it holds.
    """
    from surefoot.report.html.page import render_comparison

    labelled: dict[str, Findings] = {}
    names = []
    for run in runs:
        results = run if isinstance(run, Results) else Results.load(run)
        label = results.folder.resolve().name if results.folder else results.findings.title
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = results.findings
        names.append(str(results.folder.resolve()) if results.folder else results.rows())
    if len(labelled) < 2:
        raise InputError("Give at least two runs to compare.")
    file = OutputFile(Path(out).expanduser(), "--out", digest(names), overwrite)
    with file.writing() as page:
        page.write_bytes(render_comparison(labelled).encode(errors="replace"))
    return file.path


def _given(table: str = "", /, **arguments: Any) -> dict[str, Any]:
    """Those that are not None, under their keys in a study file."""
    return {table + key: value for key, value in arguments.items() if value is not None}


def _settings(*layers: Mapping[str, Any] | None) -> Settings:
    """A later layer overrides an earlier one."""
    return Settings.parse(nested({key: value for layer in layers for key, value in (layer or {}).items()}))


def _members(outputs: Any) -> list[Any]:
    are_paths = isinstance(outputs, list | tuple) and outputs and isinstance(outputs[0], str | PathLike)
    return list(outputs) if are_paths else [outputs]


def _named(sets: Any) -> Mapping[str, Any] | None:
    if sets is None or isinstance(sets, Mapping):
        return sets
    named: dict[str, Any] = {}
    for source in _members(sets):
        name = _set_name(source)
        named[f"{name}-{len(named) + 1}" if name in named else name] = source
    return named


def _set_name(source: Any) -> str:
    if not isinstance(source, str | PathLike):
        return "other"
    path = Path(source).expanduser().resolve()
    name = path.name if path.is_dir() else path.stem
    return f"{path.parent.name}-{name}" if name in (*LABELLED_SETS, "none") else name
