"""The sets and shifts that a run evaluates its methods on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.shift import Shift
from surefoot.core.tally import Evaluation
from surefoot.data.splits import found_in, without_suffix
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.engine.evaluating.abstention import with_abstention
from surefoot.engine.evaluating.evaluation import Trial, evaluate, evaluate_all
from surefoot.engine.findings import CLEAN, Condition
from surefoot.engine.fitting.methods import Method
from surefoot.engine.guard_info import GUARD
from surefoot.engine.sets import Sets

Evaluations = dict[tuple[str, Condition], Evaluation]

_SHIFTED_VALUES = 500 * 224 * 224 * 3  # each shift gets this many pixel values by default, and at least 50 images
_GUARD_LOGITS, _GUARD_MAP_VALUES = 1 << 22, 1 << 28


@dataclass(frozen=True)
class Trials:
    context: RunContext
    sets: Sets
    preprocess: Preprocess
    shifts: Sequence[Shift] = ()  # each with the strengths to try

    @cached_property
    def test(self) -> Feed:
        reserved = self.sets.reserved.ids if self.sets.reserved and self.cross_fitted else ()
        return replace(self.context.feed(self.sets.test, self.preprocess), second_part=frozenset(reserved))

    @cached_property
    def held_out(self) -> Feed:
        """What calibrators are fitted and methods chosen on. Where that is the test set, it is cross-fitted."""
        images = self.sets.validation or self.sets.unreserved
        return self.test if images is None else self._held_out_feed(images)

    @cached_property
    def reserved(self) -> Feed | None:
        return None if self.sets.reserved is None else self._held_out_feed(self.sets.reserved)

    def _held_out_feed(self, images: ImageSet) -> Feed:
        return self.test.own_part(images) if self.cross_fitted else self.context.feed(images, self.preprocess)

    @cached_property
    def for_guard(self) -> Feed:
        """What its thresholds are set on."""
        return self._bounded_for_guard(self.held_out)

    def _bounded_for_guard(self, feed: Feed) -> Feed:
        """Of very many saved logits, a guard that was asked for nothing takes a part, and so costs `score` little."""
        asked = self.context.settings.guard.reserved_share or self.context.settings.guard.per_class
        if asked or feed.images.images is not None:
            return feed
        first = feed.images.outputs[0][0]
        values = first.numel() if isinstance(first, torch.Tensor) else 1
        images = max(4000, _GUARD_LOGITS // len(self.context.task.classes))
        return feed.random_part(min(images, max(200, _GUARD_MAP_VALUES // values)))

    @cached_property
    def guard_test(self) -> Feed:
        """What the guard is measured on."""
        return self.for_guard if self.held_out is self.test else self._bounded_for_guard(self.test)

    @property
    def cross_fitted(self) -> bool:
        return self.sets.validation is None

    @cached_property
    def for_advice(self) -> Trial:
        if self.held_out is self.test:
            return self.by_condition[CLEAN]
        title = "Test images that are not reserved" if self.cross_fitted else "Validation images"
        return Trial(title, self.held_out, "detailed", cross_fitted=True)

    @cached_property
    def by_condition(self) -> dict[Condition, Trial]:
        cross_fitted = self.cross_fitted
        trials = {CLEAN: Trial("Clean test images", self.test, "detailed", cross_fitted)}
        for name, images in self.sets.ood.items():
            trial = Trial(f"Out of distribution: {name}", self.test.with_same_folds(images), "unlabelled", cross_fitted)
            trials[Condition(name)] = replace(trial, outside=not found_in(images, self.sets.test).any())
        test_names = set(map(without_suffix, self.sets.test.ids))
        for name, images in self.sets.shifted.items():
            trial = Trial(f"Shifted: {name}", self.test.with_same_folds(images), "labelled", cross_fitted)
            outside = (
                test_names.isdisjoint(map(without_suffix, images.ids)) and not found_in(images, self.sets.test).any()
            )
            trials[Condition("test", name, 1)] = replace(trial, outside=outside)
        for shift in self.shifts:
            for strength in shift.strengths:
                title, condition = f"Shift: {shift.name} {strength:g}", Condition("test", shift.name, strength)
                trials[condition] = Trial(title, self.under_shift, "labelled", cross_fitted, shift, strength)
        return trials

    @cached_property
    def under_shift(self) -> Feed:
        usual = max(50, _SHIFTED_VALUES // torch.Size(self.test.shape).numel())
        return self.test.random_part(self.context.settings.data.shift_limit or usual)

    def evaluate(self, methods: dict[str, Method], guard: Method, judged: Mapping[str, Evaluation]) -> Evaluations:
        """Evaluate the guard in the same forward passes as the methods.

        `judged` is what `for_advice` gave, which may be the clean test set already.
        """
        trials, evaluations = dict(self.by_condition), {}
        if trials[CLEAN] is self.for_advice or self.guard_test is not self.test:
            trial = trials.pop(CLEAN)
            clean = dict(judged) if trial is self.for_advice else evaluate(self.context, trial, methods)
            trial = replace(trial, title=f"{trial.title}, through the guard", feed=self.guard_test)
            clean |= evaluate(self.context, trial, {GUARD: guard})
            evaluations = {(name, CLEAN): evaluation for name, evaluation in clean.items()}
        found = evaluate_all(self.context, trials.values(), {**methods, GUARD: guard})
        for condition, by_name in zip(trials, found, strict=True):
            evaluations |= {(name, condition): evaluation for name, evaluation in by_name.items()}
        return with_abstention(evaluations, methods, self.by_condition, self.context)
