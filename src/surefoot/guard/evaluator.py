"""Measuring a guard: the share that it answers, its errors, its misses and its prediction sets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR
from surefoot.core.devices import to_device
from surefoot.core.images import Batch
from surefoot.core.metric import MetricType, Outcomes
from surefoot.core.predictions import AnswerSample, Predictions
from surefoot.core.task import Scope, Task
from surefoot.guard.answer_table import DRAWN
from surefoot.guard.info import OTHER_THRESHOLDS
from surefoot.metrics.ratios import Ratios
from surefoot.tasks.deciders import WITHOUT_FOLD, Decider, DecisionInputs
from surefoot.tasks.image_decision import image_ratios, judges_images

Ratio = tuple[Tensor, Tensor, Tensor]  # parts, wholes and their blocks, as `Ratios` reads them


@dataclass(frozen=True)
class LeftOut:
    """The test images that chose a guard's thresholds, and would therefore flatter it. By default there are none."""

    reserved: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))  # their seeds
    unreserved: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    planned: frozenset[str] = frozenset()  # the subjects of the promises whose thresholds the unreserved images chose

    def counted(self, batch: Batch, subject: str | None = None) -> Tensor:
        """Mark the images that count for the promise on a constraint, on the error (""), or for any other figure."""
        seeds = to_device(self.unreserved if subject in self.planned else self.reserved, batch.seeds.device)
        return ~torch.isin(batch.seeds, seeds, assume_unique=True)  # `unique` would wait for a GPU


@dataclass(frozen=True)
class GuardEvaluator:
    """Stands in for the task in an evaluation. Answers are pooled, so an image with many counts for more."""

    task: Task
    decider: Decider
    constraints: tuple[str, ...]
    left_out: LeftOut
    novelty_margin: float = 0  # how far the share of unfamiliar images may move if the limit is set on another sample
    image_margin: float = 0  # how far the share of accepted images may move if the expected quality is fitted again

    def metric_types(self, scope: Scope) -> Sequence[MetricType]:
        return [Ratios]

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        decider, batch = self.decider.on(output.logits.device), batch.on_device_of(output.logits)
        sample = self.task.sample_answers(output, batch, DRAWN)
        inputs, truth, images = decider.read(sample.output), sample.truth, sample.images
        decision = decider.decide(inputs)
        included, unreserved = self.left_out.counted(batch, "") | (truth is None), self.left_out.counted(batch)
        weights = sample.weights * (inputs.shown & included[images])
        blocks = batch.blocks[images]
        answered = weights * decision.accepted
        shares = {"answered": (answered, weights, blocks)}
        if sample.output.novelty is not None:
            shares["unfamiliar"] = weights * decision.unfamiliar, weights, blocks
        if (quality := self.task.image_quality) and judges_images(decider):
            for name, (parts, wholes) in image_ratios(quality, decider, output.per_image).items():
                shares[name] = parts * included, wholes * included, batch.blocks
        of_images = self.task.image_outcomes(output, batch, decider)
        shares |= {
            name: (1.0 * (event & included), 1.0 * included, batch.blocks) for name, event in of_images.events.items()
        }
        means, by_class = {}, {}
        if decider.dense:
            means["answers_per_image"] = (
                sample.by_image(inputs.shown * decision.accepted, len(batch)) * included,
                1.0 * included,
                batch.blocks,
            )
        if decision.prediction_set is not None:
            means["set_size"] = weights * decision.prediction_set.count_nonzero(1), weights, blocks
        correct = inputs.label == truth if truth is not None else torch.zeros_like(inputs.shown)
        if truth is not None:
            wrong, filed_under = answered * ~correct, truth.where(truth >= 0, inputs.label)
            shares["answered_error"] = wrong, answered, blocks
            offered = weights * decider.accepts_if_sure(inputs)
            for least in OTHER_THRESHOLDS:
                given = offered * (inputs.confidence >= least)
                shares[f"answered:{least:g}"] = given, weights, blocks
                shares[f"answered_error:{least:g}"] = given * ~correct, given, blocks
            if not decider.dense:
                shares["estimated_accuracy"] = (
                    weights * decider.estimated_correctness(inputs.confidence),
                    weights,
                    blocks,
                )
            by_class = {
                "all": (filed_under, weights),
                "right": (filed_under, weights * correct),
                "answered": (filed_under, answered),
                "wrong": (filed_under, wrong),
                "named": (inputs.label, answered),
                "misnamed": (inputs.label, wrong),
            }
            if decision.prediction_set is not None:
                covered = weights * decision.prediction_set.gather(1, truth[:, None])[:, 0]
                shares["set_coverage"] = covered, weights, blocks
                by_class["covered"] = filed_under, covered
            if decision.margin is not None and decision.shown is not None:
                hits = sample.weights * (decision.shown & correct & unreserved[images])
                held = hits * (sample.output.extras["needed_margin"] <= decision.margin)
                shares["margin_coverage"] = held, hits, blocks
                by_class |= {"held": (filed_under, held), "with_margin": (filed_under, hits)}
            if of_images.members is not None and of_images.missed is not None:
                missed, members = (1.0 * each * unreserved[:, None] for each in (of_images.missed, of_images.members))
                shares["missed"] = missed.sum(1), members.sum(1), batch.blocks
                classes = torch.arange(members.shape[1], device=members.device)
                by_class |= {"missed": (classes, missed.sum(0)), "members": (classes, members.sum(0))}
            for constraint, name in enumerate(self.constraints):
                counted = self.left_out.counted(batch, name)
                shares[f"missed:{name}"] = self._missed(decider, constraint, output, batch, counted)
                negatives = self.task.sample_negatives(output, batch, decider.tensors["constrained"][constraint])
                others = (sample, inputs) if negatives is None else (negatives, decider.read(negatives.output))
                means |= self._false_alarms(decider, constraint, *others, batch, included)
        for ratios in (shares, means):  # Pixels are summed here, since adding each to its block would be slow.
            for name, (parts, wholes, at) in ratios.items():
                if at is blocks:
                    ratios[name] = sample.by_run(parts), sample.by_run(wholes), blocks[:: sample.draws]
        moved = [
            name for name in shares if name.partition(":")[0].removeprefix("images_") in ("answered", "unfamiliar")
        ]
        margins = dict.fromkeys(moved if self.novelty_margin else (), self.novelty_margin)
        if self.image_margin and "images_answered" in shares:
            margins["images_answered"] = math.hypot(self.novelty_margin, self.image_margin)
        extras = {"shares": shares, "means": means, "by_class": by_class, "margins": margins}
        positions = to_device(batch.positions, images.device)[images]
        return [Outcomes(inputs.confidence, inputs.score, correct, inputs.label, positions, blocks, extras=extras)]

    def _false_alarms(
        self,
        decider: Decider,
        constraint: int,
        sample: AnswerSample,
        inputs: DecisionInputs,
        batch: Batch,
        included: Tensor,
    ) -> dict[str, Ratio]:
        """By the name of the metric: with the constraint's threshold, and by the model's own labels alone."""
        classes, own_label = decider.tensors["constrained"][constraint], sample.output.extras.get("own_label")
        unguarded = inputs.class_score[:, constraint] >= FAR if own_label is None else classes[own_label]
        alarms = {"": decider.flagged(inputs)[:, constraint], "_unguarded": unguarded}
        ratios = {}
        for suffix, flagged in alarms.items():
            false, among = self.task.false_alarms(sample, flagged, classes, len(batch))
            name = f"{self.task.alarm_metric}{suffix}:{self.constraints[constraint]}"
            ratios[name] = false * included, among * included, batch.blocks
        return ratios

    def _missed(self, decider: Decider, constraint: int, output: Predictions, batch: Batch, included: Tensor) -> Ratio:
        """For each true instance of the constrained classes: its weight if it is missed, its weight, and its block."""
        decider = decider.with_tensors(
            {"class_score": decider.tensors.get(WITHOUT_FOLD, decider.tensors["class_score"])}
        )
        positives = self.task.sample_positives(output, batch, DRAWN, decider.tensors["constrained"][constraint])
        missed = (
            decider.positive_scores(decider.read(positives.output))[:, constraint]
            <= decider.tensors["class_score"][constraint]
        )
        weights = positives.weights * included[positives.images]
        if self.decider.has_many_positives(constraint):  # the promise is about the mean image, so each counts equally
            weights = weights * DRAWN / positives.by_image(weights > 0, len(batch)).clamp(min=1e-9)[positives.images]
        return weights * missed, weights, batch.blocks[positives.images]
