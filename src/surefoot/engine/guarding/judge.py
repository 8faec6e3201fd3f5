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
from surefoot.engine.guarding.readings import DRAWN
from surefoot.metrics.ratios import Ratios
from surefoot.posthoc.deciding.decider import FAR, Decider


@dataclass(frozen=True)
class GuardJudge:
    """Stands in for the task in an evaluation. Each image counts equally, as it does in a promise."""

    task: Task
    decider: Decider
    watches: tuple[str, ...]
    reserved: Tensor  # the seeds of the test images that chose a threshold, and so do not count

    def tallies(self, scope: Scope) -> Sequence[type[Tally]]:
        return [Ratios]

    def outcomes(self, output: Output, batch: Batch) -> Iterable[Outcomes]:
        decider, sample = self.decider.on(output.logits.device), self.task.sample(output, batch, DRAWN)
        reading, truth, images = decider.read(sample.output), sample.truth, sample.images
        decision, every_block = decider.decide(reading), batch.blocks.to(images.device)
        counts = ~torch.isin(batch.seeds, sent(self.reserved, batch.seeds.device)).to(images.device) | (truth is None)
        weights, blocks = self._weights(sample, len(batch), reading.shown & counts[images]), every_block[images]
        answered = weights * decision.accepted
        shares = {"answered": (answered, weights, blocks)}
        if sample.output.novelty is not None:
            shares["unfamiliar"] = weights * decision.unfamiliar, weights, blocks
        means, by_class = {}, {}
        if decision.prediction_set is not None:
            means["set_size"] = weights * decision.prediction_set.count_nonzero(1), weights, blocks
        correct = reading.label == truth if truth is not None else torch.zeros_like(reading.shown)
        if truth is not None:
            wrong, filed = answered * ~correct, truth.where(truth >= 0, reading.label)
            shares["answered_error"] = wrong, answered, blocks
            if not decider.dense:
                shares["estimated_accuracy"] = weights * decider.credit(reading.confidence), weights, blocks
            by_class = {"all": (filed, weights), "answered": (filed, answered), "wrong": (filed, wrong)}
            by_class |= {"named": (reading.label, answered), "misnamed": (reading.label, wrong)}
            if decision.prediction_set is not None:
                covered = weights * decision.prediction_set.gather(1, truth[:, None])[:, 0]
                shares["set_coverage"], by_class["covered"] = (covered, weights, blocks), (filed, covered)
            for watch, (name, classes) in enumerate(zip(self.watches, decider.tensors["watched"], strict=True)):
                sought = self.task.sought(output, batch, DRAWN, classes)
                notice = decider.notice(decider.read(sought.output))[:, watch]
                each = self._weights(sought, len(batch), counts[sought.images])
                missed = notice <= decider.tensors["suspicion"][watch]
                shares[f"missed:{name}"] = each * missed, each, every_block[sought.images]
                alarms = decider.raised(reading)[:, watch], reading.suspicion[:, watch] >= FAR
                for suffix, raised in zip(("", "_unguarded"), alarms, strict=True):
                    false, among = self.task.false_alarms(sample, raised, classes, len(batch))
                    means[f"{self.task.alarm_metric}{suffix}:{name}"] = false * counts, among * counts, every_block
        extras = {"shares": shares, "means": means, "by_class": by_class}
        positions = sent(batch.positions, images.device)[images]
        return [Outcomes(reading.confidence, reading.score, correct, reading.label, positions, blocks, extras=extras)]

    def _weights(self, sample: Sample, images: int, counted: Tensor) -> Tensor:
        """Intervals take a weight of 1 for at most one trial, and an image of many answers may be worth more."""
        weights = counted.float()
        if not self.decider.dense:
            return weights
        return weights * DRAWN / sample.by_image(weights, images).clamp(min=1)[sample.images]
