"""What a guard's own metrics are made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.core.devices import sent
from surefoot.core.images import Batch
from surefoot.core.pipeline import Output
from surefoot.core.sample import Sample
from surefoot.core.tally import Outcomes, Tally
from surefoot.core.task import Scope, Task
from surefoot.engine.guard_info import OTHER_THRESHOLDS
from surefoot.engine.guarding.readings import DRAWN
from surefoot.metrics.ratios import Ratios
from surefoot.posthoc.deciding.decider import FAR, Decider, Reading

Ratio = tuple[Tensor, Tensor, Tensor]  # parts, wholes and their blocks, as `Ratios` reads them


@dataclass(frozen=True)
class GuardJudge:
    """Stands in for the task in an evaluation. Answers are pooled, so an image with many counts for more."""

    task: Task
    decider: Decider
    watches: tuple[str, ...]
    reserved: Tensor  # the seeds of the test images that chose a threshold, and so do not count

    def tallies(self, scope: Scope) -> Sequence[type[Tally]]:
        return [Ratios]

    def outcomes(self, output: Output, batch: Batch) -> Iterable[Outcomes]:
        decider, batch = self.decider.on(output.logits.device), batch.on_device_of(output.logits)
        sample = self.task.sample(output, batch, DRAWN)
        reading, truth, images = decider.read(sample.output), sample.truth, sample.images
        decision = decider.decide(reading)
        reserved = sent(self.reserved, batch.seeds.device)
        is_reserved = torch.isin(batch.seeds, reserved, assume_unique=True)  # `unique` would wait
        included = ~is_reserved | (truth is None)
        weights = sample.weights * (reading.shown & included[images])
        blocks = batch.blocks[images]
        answered = weights * decision.accepted
        shares = {"answered": (answered, weights, blocks)}
        if sample.output.novelty is not None:
            shares["unfamiliar"] = weights * decision.unfamiliar, weights, blocks
        for name, (parts, wholes) in self.task.image_decisions(output, batch, decider).items():
            shares[name] = parts * included, wholes * included, batch.blocks
        means, by_class = {}, {}
        if decision.prediction_set is not None:
            means["set_size"] = weights * decision.prediction_set.count_nonzero(1), weights, blocks
        correct = reading.label == truth if truth is not None else torch.zeros_like(reading.shown)
        if truth is not None:
            wrong, filed_under = answered * ~correct, truth.where(truth >= 0, reading.label)
            shares["answered_error"] = wrong, answered, blocks
            offered = weights * decider.accepts_if_sure(reading)
            for least in OTHER_THRESHOLDS:
                given = offered * (reading.confidence >= least)
                shares[f"answered:{least:g}"] = given, weights, blocks
                shares[f"answered_error:{least:g}"] = given * ~correct, given, blocks
            if not decider.dense:
                shares["estimated_accuracy"] = weights * decider.credit(reading.confidence), weights, blocks
            by_class = {
                "all": (filed_under, weights),
                "answered": (filed_under, answered),
                "wrong": (filed_under, wrong),
                "named": (reading.label, answered),
                "misnamed": (reading.label, wrong),
            }
            if decision.prediction_set is not None:
                covered = weights * decision.prediction_set.gather(1, truth[:, None])[:, 0]
                shares["set_coverage"] = covered, weights, blocks
                by_class["covered"] = filed_under, covered
            for watch, name in enumerate(self.watches):
                shares[f"missed:{name}"] = self._missed(decider, watch, output, batch, included)
                means |= self._false_alarms(decider, watch, sample, reading, batch, included)
        extras = {"shares": shares, "means": means, "by_class": by_class}
        positions = sent(batch.positions, images.device)[images]
        return [Outcomes(reading.confidence, reading.score, correct, reading.label, positions, blocks, extras=extras)]

    def _false_alarms(
        self, decider: Decider, watch: int, sample: Sample, reading: Reading, batch: Batch, included: Tensor
    ) -> dict[str, Ratio]:
        """By the name of the metric: with the watch's threshold, and by the model's own labels alone."""
        alarms = {"": decider.raised(reading)[:, watch], "_unguarded": reading.suspicion[:, watch] >= FAR}
        ratios = {}
        for suffix, raised in alarms.items():
            false, among = self.task.false_alarms(sample, raised, decider.tensors["watched"][watch], len(batch))
            name = f"{self.task.alarm_metric}{suffix}:{self.watches[watch]}"
            ratios[name] = false * included, among * included, batch.blocks
        return ratios

    def _missed(self, decider: Decider, watch: int, output: Output, batch: Batch, included: Tensor) -> Ratio:
        """For each thing of the watched classes: its weight if it is missed, its weight, and its block."""
        sought = self.task.sought(output, batch, DRAWN, decider.tensors["watched"][watch])
        missed = decider.notice(decider.read(sought.output))[:, watch] <= decider.tensors["suspicion"][watch]
        weights = sought.weights * included[sought.images]
        if decider.dense:  # the promise is about the share that is missed in an image, so each image counts equally
            weights = weights * DRAWN / sought.by_image(weights, len(batch)).clamp(min=1e-9)[sought.images]
        return weights * missed, weights, batch.blocks[sought.images]
