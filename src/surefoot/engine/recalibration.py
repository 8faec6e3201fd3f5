"""Fits a saved guard's stages and thresholds again, on new labels.

It is an ordinary run on the new images, in which the networks, the method and the promises are settled beforehand. So
the same code as ever decides which images test a promise, fits on the others, and certifies.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from surefoot.core.columns import join_on_host
from surefoot.core.devices import full_precision
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.core.pipeline import Pipeline
from surefoot.core.shift import Shift
from surefoot.data.fingerprints import fingerprints
from surefoot.data.formats.dataset import is_dataset, prepared_like
from surefoot.data.reviews.files import is_review, read_reviews
from surefoot.data.saved.logits import Kind
from surefoot.data.saved.rounding import coarsest
from surefoot.data.slicing import has_column
from surefoot.data.splits import subset, with_groups_of
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.context import RunContext
from surefoot.engine.cross_fit import CrossFitted
from surefoot.engine.deploy import deploy
from surefoot.engine.eval_sets import EvalSets
from surefoot.engine.evaluate import evaluate
from surefoot.engine.experiment import run_experiment
from surefoot.engine.findings import CLEAN, Findings, Recalibration
from surefoot.engine.method import Method
from surefoot.engine.new_labels import open_labelled
from surefoot.engine.progress import Progress
from surefoot.engine.reserve import reserve_images
from surefoot.engine.run_folder import RunFolder
from surefoot.engine.runs import Run
from surefoot.engine.screening import with_screening
from surefoot.engine.settings import Settings
from surefoot.engine.splits import Splits
from surefoot.engine.study_file import merged, nested
from surefoot.engine.used_images import group_keys, used_images, with_used_images
from surefoot.guard import selection
from surefoot.guard.evaluator import GuardEvaluator, LeftOut
from surefoot.guard.guard import Guard
from surefoot.guard.info import GUARD, GuardInfo, PromiseCondition
from surefoot.guard.options import GuardOptions
from surefoot.guard.screening_evaluator import ScreeningEvaluator
from surefoot.methods import MethodSpec
from surefoot.models.encoders import TaskEmbedder
from surefoot.shifts.registry import find_shift
from surefoot.tasks.deciders import Decider
from surefoot.tasks.registry import TASKS

_KEPT_SETTINGS = (
    "seed",
    "bins",
    "threshold",
    "ood_share",
    "max_rer",
    "tf32",
    "task",
    "learn_unknowns",
    "embed_examples",
)
_FEW_ACCEPTED = 0.1
_RANDOM_SAMPLE = "Label a random sample of all the images, whether the guard accepts them or not."


@dataclass(frozen=True)
class NewData:
    """What `recalibrate` is given, as the user gave it. `open_labelled` describes the first five."""

    data: Any
    truth: Any = None
    kind: Kind | None = None
    images: Any = None
    metadata: Any = None
    ood: Mapping[str, Any] = field(default_factory=dict)
    shifted: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedGuard:
    """A guard with the findings of the run that made it."""

    guard: Guard
    findings: Findings
    label: str  # what the report calls that run
    queued: selection.Queued  # the images of its review queues that were checked

    @property
    def info(self) -> GuardInfo:
        assert self.findings.guard is not None
        return self.findings.guard

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.findings.settings or "{}")

    @property
    def conditions(self) -> list[PromiseCondition]:
        return [each for promise in self.info.promises for each in promise.conditions]


def run_recalibration(
    old: SavedGuard, new: NewData, overrides: Mapping[str, Any], folder: RunFolder | None, progress: Progress
) -> Run:
    """Make a guard like the old one for the new data. `overrides` are settings by their dotted keys."""
    guard, chosen_on = old.guard, _chosen_on(old)
    splits, reading = _open_alike(old, new, chosen_on)
    settings = _settings(old, new, splits, overrides)
    splits.slice_by(settings.by)
    task, settings = with_screening(guard.postprocessor.task, settings, splits)
    splits.report_copies()
    context = RunContext(task, settings, guard.device, progress=progress)
    context = replace(context, cache=folder.open_cache()) if folder else context
    if isinstance(embedder := guard.pipeline.embedder, TaskEmbedder):
        context.embedder = TaskEmbedder(embedder.encoder, task)
    with full_precision(settings.tf32):
        shifts = _promised_shifts(old)
        reserve_images(context, splits, shifts, len(guard.pipeline.predictors))
        eval_sets = EvalSets(context, splits, guard.preprocess, shifts)
        context.within_memory(lambda: _check_not_chosen_by_guard(old, eval_sets))
        before = context.within_memory(lambda: _measure_old_guard(old, eval_sets))
        share = "images_answered" if "images_answered" in before else "answered"
        accepted, _, at_most = before[share]
        if accepted < _FEW_ACCEPTED and not at_most >= old.findings.estimate(share, GUARD).value:
            splits.notes.append(
                f"The old guard accepts only {accepted:.0%} here. That was taken for a shift, since nothing shows that "
                "the images were chosen by its decisions. If they were, the new promise does not hold."
            )
        findings, fitted = run_experiment(eval_sets, _GuardsNetworks(guard))
        made = deploy(context, fitted, reading, like=guard.manifest)
    spec = MethodSpec.parse(guard.method)
    method, calibrator = (
        spec.with_stages(spec.calibrator).name,
        guard.pipeline.stages[0].summary * bool(spec.calibrator),
    )
    record = Recalibration(old.label, guard.id, old.info, method, calibrator, before, tuple(chosen_on.tolist()))
    findings = with_used_images(findings, used_images(old.findings))
    return replace(findings, recalibration=record, offers_second_opinion=False), made


@dataclass
class _GuardsNetworks(MethodBuilder):
    """Builds the guard's own method from its predictors, as they are. Nothing is trained or searched for."""

    guard: Guard
    has_training = False

    def __post_init__(self) -> None:
        self.has_model, self.members = self.guard.manifest.architecture is not None, len(self.guard.manifest.members)

    def why_unavailable(self, spec: MethodSpec) -> str:
        return "" if spec.base == MethodSpec.parse(self.guard.method).base else "the guard does not hold its networks"

    def build(self, spec: MethodSpec) -> Method:
        return Method.of(spec, self.guard.postprocessor.task, CrossFitted.same(self.guard.pipeline.predictors))


def _chosen_on(old: SavedGuard) -> torch.Tensor:
    """The fingerprints of the images that trained the networks or chose the method, which must not test a promise."""
    findings = old.findings
    if findings.recalibration:
        return torch.tensor(findings.recalibration.chosen_on, dtype=torch.int64)
    chose_nothing = old.info.tested_on_all and "train" not in findings.images
    return torch.zeros(0, dtype=torch.int64) if chose_nothing else used_images(findings)


def _open_alike(old: SavedGuard, new: NewData, chosen_on: torch.Tensor) -> tuple[Splits, Mapping[str, Any]]:
    """Open the sets, with a classifier's saved outputs all rounded alike. Return them with the new guard's reading."""
    splits, guard = _open_splits(old, new, chosen_on), old.guard
    sets, reading = [splits.test, *splits.ood.values(), *splits.shifted.values()], guard.postprocessor.reading
    if not splits.test.reading:
        return splits, reading
    given = tuple(reading.get("precision", ()))
    precision = coarsest(given, *(each.reading["precision"] for each in sets))
    reading = {**reading, "precision": precision}
    if precision != given:
        postprocessor = TASKS[guard.manifest.task].postprocessor(guard.postprocessor.task, reading)
        splits = _open_splits(replace(old, guard=replace(guard, postprocessor=postprocessor)), new, chosen_on)
    return splits, reading | {"floor": splits.test.reading["floor"]}


def _open_splits(old: SavedGuard, new: NewData, chosen_on: torch.Tensor) -> Splits:
    guard = old.guard
    if isinstance(new.data, str | PathLike) and is_review(Path(new.data).expanduser()):
        raise _refused_review(Path(new.data).expanduser(), guard)
    opened = open_labelled(
        guard, old.settings, new.data, new.truth, kind=new.kind, images=new.images, metadata=new.metadata
    )
    images, keys = opened.images, fingerprints(opened.images)
    if bias := old.queued.why_chosen(keys.numpy()):
        raise _biased(images, bias)
    seen = torch.isin(keys, chosen_on)
    seen |= torch.isin(group_keys(images), chosen_on) if images.groups else False
    splits = Splits(images, notes=list(opened.notes))
    why = "the guard's method was chosen with their help, so they cannot test it"
    if seen.all():
        raise InputError(f"{images.name} holds only images of the run itself, and {why}. Give new labelled images.")
    if count := int(seen.sum()):
        splits.test = subset(images, ~seen)
        splits.warnings.append(
            f"{count:,} of the {len(images):,} images were left out. They or their groups were in the old run, "
            f"and {why}."
        )
    for name, source in _condition_sets(old, "unknown set", new.ood, "--ood").items():
        splits.ood[name] = _open_unknown(old, source, new.kind)
    for name, source in _condition_sets(old, "shifted set", new.shifted, "--shifted").items():
        splits.shifted[name] = with_groups_of(open_labelled(guard, old.settings, source).images, splits.test)
    splits.keep_apart()
    return splits


def _biased(images: ImageSet, evidence: str) -> InputError:
    return InputError(f"{images.name} is a biased sample: {evidence} No promise is certified on it. {_RANDOM_SAMPLE}")


def _refused_review(file: Path, guard: Guard) -> InputError:
    reviews = read_reviews(file, guard.classes)
    items = [item for review in reviews for item in review.items if item.reviewed]
    referred, batch = sum(each.referred for each in reviews), sum(each.referred + each.accepted for each in reviews)
    return InputError(
        f"{file} is a reviewer's file, and a review queue is a biased sample: the guard referred "
        f"{sum(not item.accepted for item in items):,} of the {len(items):,} images that were reviewed, and "
        f"{referred:,} of the {batch:,} that it saw. No promise is certified on it. {_RANDOM_SAMPLE} Give that as you "
        "gave the run's test set. surefoot check takes this file as it is."
    )


def _condition_sets(old: SavedGuard, kind: str, given: Mapping[str, Any], flag: str) -> Mapping[str, Any]:
    """Give the sets that a promise covers their old names, in order. None of them may be missing."""
    names = list(dict.fromkeys(each.name for each in old.conditions if each.kind == kind))
    lacking, others = [name for name in names if name not in given], [name for name in given if name not in names]
    if len(others) < len(lacking):
        raise InputError(f"The guard's promise also covers the {kind} {some(lacking)}. Give it again, with {flag}.")
    renamed = dict(zip(others, lacking, strict=False))
    return {renamed.get(name, name): source for name, source in given.items()}


def _open_unknown(old: SavedGuard, source: Any, kind: Kind | None) -> ImageSet:
    guard, manifest = old.guard, old.guard.manifest
    if manifest.architecture is not None:
        reader = TASKS[manifest.task].label_reader(guard.postprocessor, old.settings.get("task", {}))
        images = reader.loader.open_data(source, "test", labelled=False)
        return prepared_like(images, images, guard.preprocess) if images.preprocess and is_dataset(images) else images
    if len(manifest.members) > 1 or manifest.encoder is not None:
        raise InputError("--ood cannot be read for saved outputs of an ensemble, or with a second opinion. Use score.")
    return guard.postprocessor.open_outputs(source, kind, len(manifest.inputs.shape) - 1)


def _settings(old: SavedGuard, new: NewData, splits: Splits, overrides: Mapping[str, Any]) -> Settings:
    """The old run's settings for its guard, with its method named, and without its search and its shifts."""
    stored, info, guard = old.settings, old.info, old.guard
    spec, usual = MethodSpec.parse(guard.method), GuardOptions().model_dump(mode="json")
    # An option at its default stays unset, since some defaults depend on that. The gate and the sets stay as they were.
    options = {key: value for key, value in stored["guard"].items() if value != usual.get(key)}
    options |= {"unfamiliar": info.unfamiliar} if info.unfamiliar else {}
    options |= {"sets": info.sets} if info.sets else {}
    # A score that is named also orders the answers. One that is not is added again, and only finds unfamiliar ones.
    options["method"] = spec.name if info.by_score else spec.with_stages(spec.calibrator).name
    options["promise_on"] = list(dict.fromkeys(each.name for each in old.conditions))
    screening = dict(stored.get("screening", {}))
    if terms := guard.postprocessor.task.profile.screening:
        screening["positive"] = guard.classes[terms.positive]
    promised = {each.name for each in old.conditions if each.kind == "slice"}
    by = [column for column in stored.get("by", ()) if has_column(splits.test, column)]
    has_model = guard.manifest.architecture is not None
    table = {key: stored[key] for key in _KEPT_SETTINGS if key in stored} | {
        "title": f"{old.label}, recalibrated on {Path(splits.test.name).name}",
        "methods": list(dict.fromkeys([spec.base, spec.with_stages(spec.calibrator).name])),
        "second_opinion": (stored.get("second_opinion") or True) if guard.manifest.encoder else False,
        "by": [*by, *promised],
        "data": {"test": new.data if has_model else None, "unknown": stored["data"].get("unknown", ())},
        "guard": options,
        "screening": screening,
    }
    return Settings.parse(merged(table, nested(overrides)))


def _promised_shifts(old: SavedGuard) -> list[Shift]:
    strengths: dict[str, set[float]] = {}
    for condition in (each for each in old.conditions if each.kind == "shift"):
        strengths.setdefault(condition.name, set()).add(condition.strength)
    return [replace(find_shift(name), strengths=tuple(sorted(each))) for name, each in strengths.items()]


def _old_stages(guard: Guard) -> tuple[Pipeline, Decider]:
    """The old guard up to its decision, and the stage that decides."""
    *stages, decider = guard.pipeline.stages
    assert isinstance(decider, Decider)
    return replace(guard.pipeline, stages=tuple(stages)), decider


@torch.inference_mode()
def _check_not_chosen_by_guard(old: SavedGuard, eval_sets: EvalSets) -> None:
    """Refuse images that were evidently chosen by the old guard's decisions. Its predictions are kept for the fit."""
    context, loader, (pipeline, decider) = eval_sets.context, eval_sets.test, _old_stages(old.guard)
    task, rows = old.guard.postprocessor.task, []
    with context.progress.step("New images, through the old guard", len(loader)) as advance:
        for found in context.store.predict(loader, advance, keep=True):
            margins = selection.margins(task, decider, found.for_guard(pipeline), found.batch)
            rows.append(margins | {"positions": found.batch.positions})
    columns = {name: each.numpy() for name, each in join_on_host(rows).items()}
    groups = loader.group_numbers.numpy()[columns.pop("positions")]
    usual = selection.usually_referred(lambda metric: old.findings.estimate(metric, GUARD))
    if cliff := selection.find_cliff(columns, groups, usual):
        raise _biased(loader.images, str(cliff))


def _measure_old_guard(old: SavedGuard, eval_sets: EvalSets) -> dict[str, tuple[float, float, float]]:
    """The old guard's figures on the new images, and the `ece` of its calibrator, each with its interval."""
    context, (pipeline, decider) = eval_sets.context, _old_stages(old.guard)
    task, spec = old.guard.postprocessor.task, MethodSpec.parse(old.guard.method)
    constraints = tuple(promise.subject for promise in old.info.promises if promise.subject)
    kind = ScreeningEvaluator if task.profile.screening else GuardEvaluator
    evaluator = kind(task, decider, constraints, LeftOut())
    calibrated = replace(pipeline, stages=pipeline.stages[: bool(spec.calibrator)], embedder=None)
    key = digest(context.key, old.guard.id)
    methods = {
        GUARD: Method(spec, CrossFitted.same(pipeline), key=digest(key, GUARD), evaluators=CrossFitted.same(evaluator)),
        spec.name: Method(spec, CrossFitted.same(calibrated), key=key),
    }
    eval_set = replace(eval_sets.by_condition[CLEAN], title="New images, as the old guard does on them", slices=None)
    found = evaluate(context, replace(eval_set, scope="labelled"), methods)
    figures = found[GUARD].metrics | {"ece": found[spec.name].metrics["ece"]}
    return {name: (each.value, each.low, each.high) for name, each in figures.items()}
