"""The sets and shifts that a run evaluates its methods on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.metric import Evaluation
from surefoot.core.predictions import FOLDS
from surefoot.core.shift import Shift
from surefoot.core.task import Scope
from surefoot.data.loader import Loader
from surefoot.data.splits import found_in, same_names
from surefoot.engine.abstention import unknown_classes, with_abstention
from surefoot.engine.context import RunContext
from surefoot.engine.evaluate import EvalSet, evaluate, evaluate_all
from surefoot.engine.findings import CLEAN, Condition
from surefoot.engine.method import Evaluator, Method
from surefoot.engine.plan import wants_embedding
from surefoot.engine.slice_recording import Slices
from surefoot.engine.splits import Splits
from surefoot.guard.evaluator import GuardEvaluator, LeftOut
from surefoot.guard.info import GUARD, Promise

Evaluations = dict[tuple[str, Condition], Evaluation]

_SHIFTED_VALUES = 500 * 224 * 224 * 3  # each shift gets this many pixel values by default, and at least 50 images
_GUARD_LOGITS, _GUARD_MAP_VALUES = 1 << 22, 1 << 28


@dataclass(frozen=True)
class EvalSets:
    """A loader for each role that a run's images play, and an EvalSet for each condition that is measured."""

    context: RunContext
    splits: Splits
    preprocess: Preprocess
    shifts: Sequence[Shift] = ()  # each with the strengths to try

    @cached_property
    def test(self) -> Loader:
        reserved = self.splits.reserved.ids if self.splits.reserved and self.cross_fitted else ()
        return replace(self.context.loader(self.splits.test, self.preprocess), second_part=frozenset(reserved))

    @cached_property
    def held_out(self) -> Loader:
        """The images on which calibrators are fitted and methods chosen. Without validation images, the test set."""
        images = self.splits.validation or self.splits.unreserved
        return self.test if images is None else self._held_out_loader(images)

    @cached_property
    def reserved(self) -> Loader | None:
        return None if self.splits.reserved is None else self._held_out_loader(self.splits.reserved)

    def _held_out_loader(self, images: ImageSet) -> Loader:
        return self.test.own_part(images) if self.cross_fitted else self.context.loader(images, self.preprocess)

    @cached_property
    def for_guard(self) -> Loader:
        """The images on which the guard's thresholds are set."""
        return self._bounded_for_guard(self.held_out)

    def _bounded_for_guard(self, loader: Loader) -> Loader:
        """A random part of very many saved outputs, which is enough for a guard that makes no promise."""
        asked = self.context.settings.guard.is_tested or self.context.settings.guard.per_class
        if asked or loader.images.images is not None:
            return loader
        first = loader.images.outputs[0][0]
        values = first.numel() if isinstance(first, torch.Tensor) else 1
        images = max(4000, _GUARD_LOGITS // len(self.context.task.classes))
        return loader.random_part(min(images, max(200, _GUARD_MAP_VALUES // values)))

    @cached_property
    def guard_test(self) -> Loader:
        """The images on which the guard is measured."""
        return self.for_guard if self.held_out is self.test else self._bounded_for_guard(self.test)

    @property
    def cross_fitted(self) -> bool:
        return self.splits.validation is None

    @cached_property
    def for_advice(self) -> EvalSet:
        """The evaluation by which a method is recommended."""
        if self.held_out is self.test:
            return self.by_condition[CLEAN]
        title = "Test images that are not reserved" if self.cross_fitted else "Validation images"
        return EvalSet(title, self.held_out, "detailed", cross_fitted=True)

    @cached_property
    def by_condition(self) -> dict[Condition, EvalSet]:
        cross_fitted = self.cross_fitted
        slices = Slices.of(self.splits.slicings, self.test)
        eval_sets = {CLEAN: EvalSet("Clean test images", self.test, "detailed", cross_fitted, slices=slices)}
        for name, images in self.splits.ood.items():
            eval_sets[Condition(name)] = self._unknown_set(name, images)
        for name, images in self.splits.shifted.items():
            eval_sets[Condition("test", name, 1)] = self._other_set(f"Shifted: {name}", images, "labelled")
        for shift in self.shifts:
            for strength in shift.strengths:
                title, condition = f"Shift: {shift.name} {strength:g}", Condition("test", shift.name, strength)
                eval_sets[condition] = EvalSet(title, self.under_shift, "labelled", cross_fitted, shift, strength)
        return eval_sets

    def _unknown_set(self, name: str, images: ImageSet) -> EvalSet:
        """If the run learns from it, each of its classes lies in one fold, and is judged by a fit that lacks it."""
        eval_set = self._other_set(f"Out of distribution: {name}", images, "unlabelled")
        if not self.context.settings.learn_unknowns:
            return eval_set
        others = {"the test set": self.splits.test}
        others |= {f"the set '{own}'": each for own, each in self.splits.ood.items() if own != name}
        others |= {f"the reserved part of '{on.name}'": each for on, each in self.splits.reserved_sets.items()}
        for other in (other for other, each in others.items() if found_in(images, each).any()):
            raise InputError(
                f"The set '{name}' shares images with {other}, which would then be learned from too. "
                "Remove them, or leave out --learn-unknowns."
            )
        loader, classes = eval_set.loader, unknown_classes(images)[1]
        if classes.any() and not images.groups:
            loader = replace(loader, given_folds=classes % FOLDS)
            how = "Each of its classes was judged by a fit that saw no image of that class."
        else:
            how = "Each image was judged by a fit that saw others of the set, so other kinds of unknown may fare worse."
        self.splits.notes.append(f"The second opinion learned from the set '{name}'. {how}")
        return replace(eval_set, loader=loader, learned=True)

    def _other_set(self, title: str, images: ImageSet, scope: Scope) -> EvalSet:
        test = self.splits.test
        shares_images = bool(found_in(images, test).any())
        if scope == "labelled":  # a shifted copy of a test image is known by its name
            shares_images |= bool(same_names(images, test).any())
        return EvalSet(title, self.test.with_same_folds(images), scope, self.cross_fitted, outside=not shares_images)

    @cached_property
    def under_shift(self) -> Loader:
        """The test images that each shift is applied to."""
        values = math.prod(self.test.shape)
        if wants_embedding(self.context.settings):  # the encoder enlarges small images, and then takes most of the time
            values = max(values, 3 * math.prod(self.context.embedder.encoder.size))
        usual = max(50, _SHIFTED_VALUES // values)
        return self.test.random_part(self.context.settings.data.shift_limit or usual)

    def evaluate(
        self, methods: dict[str, Method], guard: Method, promises: Sequence[Promise], judged: Mapping[str, Evaluation]
    ) -> Evaluations:
        """Evaluate the methods on each set without a shift, and the guard in the same forward passes.

        `judged` is what `for_advice` gave, which may be the clean test set already.
        """
        eval_sets = {condition: each for condition, each in self.by_condition.items() if each.shift is None}
        evaluations = {}
        if eval_sets[CLEAN] is self.for_advice or self.guard_test is not self.test:
            eval_set = eval_sets.pop(CLEAN)
            clean = dict(judged) if eval_set is self.for_advice else evaluate(self.context, eval_set, methods)
            eval_set = replace(eval_set, title=f"{eval_set.title}, through the guard", loader=self.guard_test)
            eval_set = replace(eval_set, slices=Slices.of(self.splits.slicings, self.guard_test))
            clean |= evaluate(self.context, eval_set, {GUARD: guard})
            evaluations = {(name, CLEAN): evaluation for name, evaluation in clean.items()}
        work = [(each, {**methods, GUARD: self._guard_on(condition, guard)}) for condition, each in eval_sets.items()]
        found = evaluate_all(self.context, work)
        for condition, by_name in zip(eval_sets, found, strict=True):
            evaluations |= {(name, condition): evaluation for name, evaluation in by_name.items()}
        if any(each.has_planned_threshold and not each.subject for each in promises):
            for condition, evaluation in self._guard_on_reserved_sets(guard):
                evaluations[GUARD, condition] |= evaluation
        return with_abstention(evaluations, methods, self.by_condition, self.context)

    def _guard_on_reserved_sets(self, guard: Method) -> Iterator[tuple[Condition, Evaluation]]:
        """Measure a guard whose error's threshold the sets' other images chose. The reserved ones set its misses."""
        for promised, images in self.splits.reserved_sets.items():
            is_unknown = promised.kind == "unknown set"
            condition = Condition(promised.name) if is_unknown else Condition("test", promised.name, 1)
            eval_set = self._other_set(f"Reserved images: {promised.name}", images, self.by_condition[condition].scope)
            found = evaluate(self.context, eval_set, {GUARD: self._guard_on(condition, guard)})[GUARD]
            metrics = {name: each for name, each in found.metrics.items() if not name.startswith("missed:")}
            yield condition, Evaluation(metrics)

    def _guard_on(self, condition: Condition, guard: Method) -> Method:
        """A shifted set that a promise covers has lost its reserved images, so all its others must count."""
        if guard.evaluators is None or all(each.name != condition.shift for each in self.splits.reserved_sets):
            return guard

        def counting_all(evaluator: Evaluator) -> Evaluator:
            assert isinstance(evaluator, GuardEvaluator)
            return replace(evaluator, left_out=LeftOut())

        return replace(guard, evaluators=guard.evaluators.map(counting_all))
