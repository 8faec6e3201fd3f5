"""Fitting each method's calibrator and score on the held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch

from surefoot.core.digest import digest
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.pipeline import Pipeline
from surefoot.core.predictions import FOLDS, LabelledPredictions
from surefoot.core.storage import Entry
from surefoot.engine.building.timing import seconds_to_embed
from surefoot.engine.cross_fit import CrossFitted, Fold, cross_fit
from surefoot.engine.held_out import HeldOut, samplings_of
from surefoot.engine.method import Method
from surefoot.guard.stages import stages_entry, stages_from
from surefoot.methods import BASELINE, MethodSpec
from surefoot.shifts.registry import FAMILIES

# An estimator fitted on all the rows of a fold; and then, if it reads shifted copies, without each family of shift.
Fits = CrossFitted[list[Estimator]]


@dataclass
class Fitter:
    """Fits methods, each stage once however many methods share it, and keeps the results in the run's cache."""

    held_out: HeldOut
    families: Sequence[str] = ()  # of the shifts that methods will be measured under
    _with_members: set[tuple[str, ...]] = field(default_factory=set)  # the networks whose passes are kept apart
    _fits: dict[object, Fits] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.context = self.held_out.context
        self.families = [family for family in FAMILIES if family in self.families]

    def fit(self, built: Sequence[Method]) -> tuple[dict[str, Method], dict[str, str]]:
        """The methods by name, and the reason for each of those whose stages cannot be fitted."""
        cache, methods = self.context.cache, self.prepared(built)
        staged = {name: method for name, method in methods.items() if method.spec.has_stages}
        keys = {name: digest(method.key, self._unseen(*method.spec.estimators)) for name, method in staged.items()}
        entries = {name: cache.get(key) for name, key in keys.items()}
        self.held_out.collect([method.pipelines for name, method in staged.items() if entries[name] is None])
        unfit = {}
        for name, method in staged.items():
            if (entry := entries[name]) is None:
                cache.put(keys[name], entry := self._fit_stages(method))
            if isinstance(entry.info, str):
                unfit[name] = entry.info
                del methods[name]
            else:
                methods[name] = self._with_stages(method, stages_from(entry, self.context.device))
        return methods, unfit

    def prepared(self, built: Sequence[Method]) -> dict[str, Method]:
        """The methods by name, with their keys but no stages yet.

        Methods of the same networks share their predictions with each other and with the guard, so if one needs each
        pass apart, all of them keep the passes.
        """
        guard = MethodSpec.parse(self.context.settings.guard.method or BASELINE)
        for method in built:
            specs = [method.spec, *([guard] if guard.base == method.spec.base else [])]
            if self.context.task.small_outputs or any(map(_needs_members, specs)):
                self._with_members.add(method.pipelines.full.sampling)
        return {method.spec.name: self._keyed(method) for method in built}

    def _keyed(self, method: Method) -> Method:
        spec, task = method.spec, self.context.task
        merge = task.merge_with_members if method.pipelines.full.sampling in self._with_members else task.merge
        embedder = self.context.embedder if "embedding" in spec.needs else None
        pipelines = method.pipelines.map(lambda each: replace(each, merge=merge, stages=(), embedder=embedder))
        held_out = self.held_out.loader.key if spec.has_stages else None
        training = self.held_out.training.key if self.held_out.training and "training features" in spec.needs else None
        if self.held_out.unknown and "unknowns" in spec.needs:
            held_out = digest(held_out, [each.key for each in self.held_out.unknown])
        key = digest(
            self.context.key, samplings_of(pipelines), [each.key for each in spec.estimators], held_out, training
        )
        seconds = 0 if embedder is None else seconds_to_embed(self.context)
        return replace(method, pipelines=pipelines, key=key, unseen={}, embedding_seconds=seconds)

    def _unseen(self, *estimators: Estimator) -> Sequence[str]:
        """The families of shift under which these estimators are measured by fits that never saw them."""
        return self.families if any("shifted copies" in each.needs for each in estimators) else ()

    @torch.inference_mode(False)
    def _fit_stages(self, method: Method) -> Entry:
        """All the fits of the first stage, and then those of the second; or else the reason why there are none."""
        fits: list[Fits] = []
        try:
            if len((self.held_out.sample(method.pipelines).blocks % FOLDS).unique()) < 2:
                raise Inapplicable(f"too few {self.context.task.profile.units} were found to fit it on")
            estimators = method.spec.estimators
            for count, estimator in enumerate(estimators, 1):
                key = samplings_of(method.pipelines), *(each.key for each in estimators[:count])
                if key not in self._fits:
                    self._fits[key] = self._cross_fit(estimator, method, fits)
                fits.append(self._fits[key])
        except Inapplicable as reason:
            return Entry({}, str(reason))
        return stages_entry([stage for each in fits for of_fold in each for stage in of_fold])

    def _cross_fit(self, estimator: Estimator, method: Method, earlier: Sequence[Fits]) -> Fits:
        # A score may read the members without needing them, so it gets them wherever they cost little.
        with_members = estimator.name == method.spec.score and self.context.task.small_outputs
        estimator = self.context.task.adapted(estimator)
        families = [FAMILIES[family] for family in self._unseen(estimator)]

        def after_earlier(rows: LabelledPredictions, fold: Fold) -> LabelledPredictions:
            for fits in earlier:
                stage = fits[fold][0]
                rows = replace(rows, logits=stage(rows).logits, at_best_temperature=stage.only_divides)
            return rows

        def fit(rows: LabelledPredictions, fold: Fold) -> list[Estimator]:
            return estimator.fitted_without(after_earlier(rows, fold), families)

        def fit_like_folds(rows: LabelledPredictions, by_fold: Sequence[list[Estimator]]) -> list[Estimator] | None:
            fitted = estimator.fitted_like(after_earlier(rows, None), [fits[0] for fits in by_fold])
            return None if fitted is None else [fitted]

        held_out = self.held_out.supply(estimator, method.pipelines, with_members)
        if not (earlier or families) and (stages := estimator.fitted_by_fold(held_out)):
            return CrossFitted.of([stage] for stage in stages)
        return cross_fit(fit, held_out, fit_like_folds)

    def _with_stages(self, method: Method, stored: Sequence[Estimator]) -> Method:
        """`stored` is in the order in which `_fit_stages` gives them."""
        left = iter(stored)
        fits = [
            CrossFitted.of(list(islice(left, 1 + len(self._unseen(estimator)))) for _ in method.pipelines)
            for estimator in method.spec.estimators
        ]

        def pipelines(variant: int) -> CrossFitted[Pipeline]:
            by_fold = zip(method.pipelines, *fits, strict=True)
            return CrossFitted.of(
                replace(pipeline, stages=tuple(each[min(variant, len(each) - 1)] for each in stages))
                for pipeline, *stages in by_fold
            )

        unseen = {family: pipelines(number) for number, family in enumerate(self._unseen(*method.spec.estimators), 1)}
        return replace(method, pipelines=pipelines(0), unseen=unseen)


def _needs_members(spec: MethodSpec) -> bool:
    """Keeping passes apart takes room. A lone pass that no calibrator changes is its own member."""
    return "members" in spec.needs and bool(spec.calibrator or spec.ensemble or spec.sampled)
