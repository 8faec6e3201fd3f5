"""The two ways into an experiment: a model with images, or saved outputs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from surefoot.core.devices import choose_device, full_precision
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, import_extra
from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.core.model import Model
from surefoot.core.shift import Shift
from surefoot.core.task import Task
from surefoot.data.decode import unused_bands
from surefoot.data.formats.dataset import is_dataset, prepared_like
from surefoot.data.metadata import declaring_metadata
from surefoot.data.saved.rounding import coarsest
from surefoot.data.saved_images import ImageSources, has_names, with_images
from surefoot.engine.building.builder import ModelBuilder, SavedOutputsBuilder
from surefoot.engine.building.resources import RunResources
from surefoot.engine.cache import Cache
from surefoot.engine.context import RunContext
from surefoot.engine.deploy import deploy
from surefoot.engine.eval_sets import EvalSets
from surefoot.engine.experiment import run_experiment
from surefoot.engine.findings import Findings
from surefoot.engine.fit_guard import check_guard_settings
from surefoot.engine.jobs import Runner
from surefoot.engine.metadata import with_metadata
from surefoot.engine.near_copies import list_near_copies
from surefoot.engine.plan import select_methods, wants_embedding
from surefoot.engine.probe import with_fitted_probe
from surefoot.engine.progress import Progress
from surefoot.engine.promise_conditions import shifts_to_add
from surefoot.engine.reserve import reserve_images
from surefoot.engine.run_folder import RunFolder
from surefoot.engine.screening import with_screening
from surefoot.engine.settings import Settings
from surefoot.engine.splits import Splits, open_splits
from surefoot.guard.guard import Guard
from surefoot.models.registry import find_source
from surefoot.models.weights import check_distinct
from surefoot.shifts.registry import check_strength, custom_shift, find_shift
from surefoot.tasks.loader import Saved, TaskLoader
from surefoot.tasks.mismatch import check_model_suits_data
from surefoot.tasks.pictures import picture
from surefoot.tasks.registry import open_by_evidence

Run = tuple[Findings, Guard]
SavedSource = tuple[Sequence[Any], Any]  # each member's outputs, and the truth


def run_model(settings: Settings, module: nn.Module | None, folder: RunFolder | None, progress: Progress) -> Run:
    """Compare methods on a model and images. `module` is the model, unless the settings name it."""
    with full_precision(settings.tf32), declaring_metadata(settings.by), _runner(settings) as runner:
        return _run_model(settings, module, folder, progress, runner)


def _run_model(
    settings: Settings, module: nn.Module | None, folder: RunFolder | None, progress: Progress, runner: Runner
) -> Run:
    named = _shifts(settings, settings.shifts or ())  # a wrong name is found before anything is opened
    task, model, splits, from_scratch = _open(settings, module)
    usual = [(name, ()) for name in task.default_shifts if name not in settings.data.shifted]
    shifts = _shifts(settings, usual) if settings.shifts is None else named
    splits.notes += dict.fromkeys(task.shift_notes[each.name] for each in shifts if each.name in task.shift_notes)
    settings = settings.model_copy(update={"title": settings.title or f"{model.name} on {Path(splits.test.name).name}"})
    task, settings = with_screening(task, settings, splits)
    context = _run_context(task, settings, folder, progress, runner)
    tables, galleries = list_near_copies(context, splits)
    splits.report_copies()
    if settings.shifts is None and model.is_costly(context.loader(splits.test, model.preprocess).shape):
        shifts = [replace(shift, strengths=shift.strengths[1:2]) for shift in shifts]
        splits.notes.append("The network is costly, so each shift was tried at one strength. --shifts gives all three.")
    shifts += _shifts(settings, [(name, ()) for name in shifts_to_add(settings, splits, shifts)])
    reserve_images(context, splits, shifts, len(model.trained))
    eval_sets = EvalSets(context, splits, model.preprocess, shifts)
    if model.needs_probe:
        model = _with_probe(eval_sets, model)
    supply = RunResources(context, model, splits, eval_sets.held_out, from_scratch)
    findings, fitted = run_experiment(eval_sets, ModelBuilder(supply))
    findings = replace(findings, tables=(*findings.tables, *tables), galleries=(*findings.galleries, *galleries))
    pixels = eval_sets.test.first().images
    assert pixels is not None
    seen = picture(pixels[0], f"{model.preprocess.describe().capitalize()}: {model.preprocess_origin}.")
    return replace(findings, seen=seen, assumed=model.assumed and not from_scratch), deploy(context, fitted)


def _with_probe(eval_sets: EvalSets, model: Model) -> Model:
    """Fit the model's linear probe. That takes long, so the names in the settings are checked first."""
    context, splits = eval_sets.context, eval_sets.splits
    builder = ModelBuilder(RunResources(context, model, splits, eval_sets.held_out, from_scratch=False))
    check_guard_settings(context, builder)
    select_methods(context, builder, eval_sets.held_out.groups, unknowns=bool(splits.ood))
    assert splits.train is not None
    model, note = with_fitted_probe(context, model, splits.train)
    splits.notes.append(note)
    return model


def _open(settings: Settings, module: nn.Module | None) -> tuple[Task, Model, Splits, bool]:
    """Choose the task, open the model and the sets, and number the sets' classes as the model does.

    The last value says whether the model's networks are to be trained from scratch.
    """
    data = settings.data
    if module is None:
        find_source(settings.model.name)  # a wrong name would otherwise show as data of the wrong task
    source = data.train if isinstance(data.test, int | float | None) else data.test
    open_with = partial(_open_with, settings, module, source)
    return open_by_evidence(settings.task, lambda each: each.recognises(settings.model, module, source), open_with)


def _open_with(
    settings: Settings, module: nn.Module | None, source: Any, task_loader: TaskLoader
) -> tuple[Task, Model, Splits, bool]:
    from_scratch = settings.data.train is not None and settings.training.epochs > 0
    splits = _open_splits(task_loader, settings, module, source, from_scratch)
    reference = splits.train if splits.train and from_scratch else splits.test
    if from_scratch and (settings.model.prompts or settings.model.probe):
        raise InputError("model.prompts and model.probe keep the network frozen. Set training.epochs = 0.")
    if from_scratch:
        model = task_loader.open_model(settings.model, module, reference, to_train=True)
    else:
        model = task_loader.open_frozen(settings.model, module, splits.test, splits.train)
    if from_scratch and model.opaque:
        raise InputError(f"{model.name} cannot be trained: {model.opaque.rstrip('.')}. Set training.epochs = 0.")
    if not from_scratch and not model.trained:
        raise InputError(f"{model.name} has no trained weights. Give --weights, or train it in a study.")
    if reference.preprocess is not None and is_dataset(reference):
        splits.change_all(lambda images: prepared_like(images, reference, model.preprocess))
    # An unnamed model takes its class names from one set, so that a name means the same class in all.
    named = replace(model, classes=task_loader.align(splits.train or splits.test, model).classes or model.classes)
    splits.change_labelled(lambda images: task_loader.align(images, named))
    splits.notes += [*task_loader.notes, *model.notes]
    assert splits.test.images is not None
    splits.warnings += [*model.warnings, *unused_bands(splits.test.images[0], model.preprocess)]
    return task_loader.task(splits.test.classes or model.classes), model, splits, from_scratch


def _open_splits(
    task_loader: TaskLoader, settings: Settings, module: nn.Module | None, source: Any, from_scratch: bool
) -> Splits:
    """Open the sets, and blame the model if the data is plainly of a task that it does not perform.

    `source` is the data from which the task was chosen, unless the user named the task.
    """

    def check_model(opened: ImageSet | None) -> None:
        if "name" not in settings.task:
            name = settings.model.name or getattr(module, "__name__", type(module).__name__)
            check_model_suits_data(
                task_loader, name, source, "train" if source is settings.data.train else "test", opened
            )

    try:
        splits = open_splits(task_loader, settings, from_scratch)
    except InputError:
        check_model(None)
        raise
    check_model(splits.test)
    return splits


@full_precision()
def run_saved(
    settings: Settings,
    test: SavedSource,
    validation: SavedSource | None,
    ood: Mapping[str, Sequence[Any]],
    images: ImageSources,
    folder: RunFolder | None,
    progress: Progress,
) -> Run:
    """Compare methods on saved outputs. `ood` has each member's outputs on each out-of-distribution set."""
    needing_a_model = {"model", "data", "training", "dropout", "shifts", "members", "repeats", "cluster"}
    for table in sorted(settings.model_fields_set & needing_a_model):
        raise InputError(f"The setting '{table}' needs a model and images, which score does not have. Use audit.")
    with declaring_metadata(settings.by):
        task_loader, saved = open_by_evidence(
            settings.task,
            lambda each: each.recognises_saved(test[0][0], test[1]),
            lambda each: (each, each.open_saved(*test, labelled=True)),
        )
    members = saved.images.outputs
    if len(members) > 1 and not isinstance(members[0], Lazy):
        check_distinct([digest(member) for member in members], saved.images.name)

    def beside(outputs: Sequence[Any], truth: Any, labelled: bool) -> Saved:
        with declaring_metadata(settings.by):
            other = task_loader.open_saved(outputs, truth, labelled, like=saved)
        if len(other.images.outputs) != len(members):
            counts = f"{len(other.images.outputs)} models, but {saved.images.name} those of {len(members)}"
            raise InputError(f"{other.images.name} holds the outputs of {counts}. Give the same members for both.")
        return other

    sources = [*([(*validation, True)] if validation else []), *((each, None, False) for each in ood.values())]
    others = [beside(*each) for each in sources]
    # Rounding alone would tell the sets apart, so all are read again as coarsely as any of them is rounded.
    precisions = [each.reading.get("precision", ()) for each in (saved, *others)]
    if (precision := coarsest(*precisions)) != precisions[0]:
        saved = replace(saved, reading={**saved.reading, "precision": precision, "floor": None})
        saved = beside(*test, labelled=True)
        others = [beside(*each) for each in sources]
    notes = [note for each in (saved, *others) for note in each.notes]
    held = with_metadata(others.pop(0).images, validation[1], "val", settings) if validation else None
    unknown = {name: each.images for name, each in zip(ood, others, strict=True)}
    splits = Splits(with_metadata(saved.images, test[1], "test", settings), held, ood=unknown, notes=notes)
    if held is not None and held.key == saved.images.key:
        raise InputError(
            f"{held.name} is the test set itself. Leave --validation out, and the test set is cross-fitted."
        )
    if embeds := wants_embedding(settings):
        _add_images(splits, saved.task, images)
    elif any(each is not None for each in (images.test, images.validation, *images.ood.values())):
        raise InputError("The images serve only a second opinion. Add --second-opinion, or leave them out.")
    splits.keep_apart()
    splits.slice_by(settings.by)
    settings = settings.model_copy(update={"title": settings.title or Path(saved.images.name).name})
    task, settings = with_screening(saved.task, settings, splits)
    splits.report_copies()
    context = _run_context(task, settings, folder, progress, Runner())
    reserve_images(context, splits, (), len(members))
    preprocess = Preprocess(context.embedder.encoder.size, None, "bicubic", channels=3) if embeds else Preprocess()
    eval_sets = EvalSets(context, splits, preprocess)
    findings, fitted = run_experiment(eval_sets, SavedOutputsBuilder(task, len(members)))
    if requirement := task.input_requirements(fitted.held_out.images, fitted.pipeline)[0]:
        findings = replace(findings, notes=(*findings.notes, requirement))
    return findings, deploy(eval_sets.context, fitted, saved.reading)


def _add_images(splits: Splits, task: Task, sources: ImageSources) -> None:
    """Join each set of saved outputs to its images."""
    if not (task.second_opinion and task.one_row_per_image):
        raise InputError("score has a second opinion only for a classifier, with an output for every class. Use audit.")

    def joined(saved: ImageSet, own: Any, option: str) -> ImageSet:
        if own is not None or not (has_names(saved) and isinstance(sources.test, str | PathLike)):
            return with_images(saved, own, option)
        found = with_images(saved, sources.test, option)
        if not set(found.digests).isdisjoint(splits.test.digests):  # two sets may well use the same file names
            raise InputError(f"Under --images, the names in {saved.name} lead to test images. Give {option}.")
        return found

    splits.test = with_images(splits.test, sources.test, "--images")
    splits.validation = splits.validation and joined(splits.validation, sources.validation, "--validation-images")
    splits.ood = {name: joined(each, sources.ood.get(name), "--ood-images") for name, each in splits.ood.items()}


def _run_context(
    task: Task, settings: Settings, folder: RunFolder | None, progress: Progress, runner: Runner
) -> RunContext:
    device = choose_device(settings.device)
    return RunContext(task, settings, device, folder.open_cache() if folder else Cache(None), progress, runner)


def _runner(settings: Settings) -> AbstractContextManager[Runner]:
    if not settings.cluster:
        return nullcontext(Runner())
    import_extra("distributed", "cluster")
    from surefoot.engine.cluster.client import connect

    return connect(settings.cluster, settings.device)


def _shifts(settings: Settings, wanted: Iterable[tuple[Any, Sequence[float]]]) -> list[Shift]:
    """Look up and check the shifts. `wanted` has each shift's name or function, with any strengths."""
    shifts = {}
    for source, strengths in wanted:
        shift = custom_shift(source) if callable(source) else find_shift(str(source))
        for strength in strengths:
            check_strength(shift, strength)
        if shift.name in shifts or shift.name in settings.data.shifted:
            raise InputError(
                f"Two shifts are called '{shift.name}'. List each once, and give a shifted set another name."
            )
        shifts[shift.name] = replace(shift, strengths=tuple(sorted(set(strengths or shift.strengths) - {0})))
    return [shift for shift in shifts.values() if shift.strengths]
