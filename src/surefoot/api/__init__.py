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
from surefoot.engine.sets import LABELLED_SETS
from surefoot.engine.settings import Settings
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
    """Judge saved outputs: a file, several files of an ensemble's members, or an array with `truth`.

    `ood` and `validation` are saved in the same way; `ood` may be a dict of named sets. `kind` says "logits" or
    "probabilities" where the file does not. `settings` takes any key of a study file, as in {"task.kind": "logits"}.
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

    `model` is a module, or a name such as "timm:resnet18.a1_in1k". A set of images is a path or a torch Dataset; `ood`
    and `shifted` may be several, in a list or a dict of names. `shifts` is "none", names and functions, or a dict of
    them with strengths. `max_error` and `max_miss`, as in {"defect": 0.05}, are what the run's guard must promise.
    `settings` takes any key of a study file, as in {"training.finetune_epochs": 3}.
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
    """Train and compare as a study file says. With `out`, finished work is kept there and never done twice.

    `data` is the folder that holds its sets. `settings` overrides its keys, as in {"training.epochs": 5}.
    `cluster`, here and in `audit`, is "local" or the address of a Dask scheduler.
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
