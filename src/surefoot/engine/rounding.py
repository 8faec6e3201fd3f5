"""Measures how coarsely a classifier's saved probabilities may be rounded before its guard answers them otherwise."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR
from surefoot.core.columns import join_on_host
from surefoot.core.seeds import reseed
from surefoot.data.saved.rounding import STEPS, floor_of, rounded
from surefoot.engine.fit_guard import FittedGuard
from surefoot.guard import drift
from surefoot.tasks.postprocessor import decide

_FEWEST_IMAGES, _MOST_IMAGES, _MOST_LOGITS = 300, 1000, 1 << 17
_COARSE, _ZEROED = 1e-3, 0.01  # a finer step is tried only if it turns this share of the probabilities into 0
_FEWEST_CHANGED = 5  # images; fewer may change by chance
_MORE_UNFAMILIAR = 0.02  # the share of all images by which rounding may raise those that are called unfamiliar
_LESS_NOVEL = 0.2  # the fall in novelty, as a gap between distributions, from which unknown images may slip through
_MOVED = 0.05  # the share of decisions that may change. Under a promise, so many of the accepted ones may be new.


@torch.inference_mode()
def too_coarse(fitted: FittedGuard, reading: Mapping[str, Any]) -> float | None:
    """Return the finest step that measurably changes what the guard does with held-out outputs, if any step does.

    Rounding turns the smallest probabilities into 0, and the gate compares those. It also moves answers across
    the guard's thresholds.
    """
    if fitted.pipeline.embedder is not None:  # Its gate compares embeddings, which are slow to compute again.
        return None
    # Rows that hold the top class only end in that class's number, which is no logit.
    width = fitted.pipeline.uncalibrated(fitted.held_out.first(), {}).logits.shape[1]
    loader, most = fitted.held_out, min(_MOST_IMAGES, max(_FEWEST_IMAGES, _MOST_LOGITS // width))
    order = reseed(loader.seeds, "part").argsort()
    order = order[loader.folds[order].argsort(stable=True)]  # Each further fold would take a batch of its own.
    batches = list(loader.batches(torch.zeros(len(loader), dtype=torch.bool).index_fill_(0, order[:most], True)))

    def coarser(saved: Tensor, step: float) -> Tensor:
        logits = rounded(saved[:, :width].softmax(1), step).log()
        floor = logits.logsumexp(1, keepdim=True) + (reading["floor"] or floor_of(step, width))
        return torch.cat([logits.maximum(floor), saved[:, width:]], 1)

    def answers(step: float) -> dict[str, Tensor]:
        parts = []
        for fold, batch in batches:
            outputs = tuple(coarser(each, step) if step else each for each in batch.outputs or ())
            output = fitted.method.pipelines[fold](replace(batch, outputs=outputs))
            decision = decide(fitted.pipeline.stages[-1], output)
            novelty = torch.full_like(decision.confidence, -FAR) if output.novelty is None else output.novelty
            parts.append({"accepted": decision.accepted, "unfamiliar": decision.unfamiliar, "novelty": novelty})
        return join_on_host(parts)

    own = answers(0)
    images, accepted, unfamiliar = len(own["accepted"]), int(own["accepted"].sum()), int(own["unfamiliar"].sum())
    probs = torch.cat([each[:, :width].softmax(1) for _, batch in batches for each in batch.outputs or ()])
    for step in _worth_trying(probs, reading["step"]):
        new = answers(step)
        fall, moved = drift.gap(new["novelty"], own["novelty"]), new["accepted"] != own["accepted"]
        changes = [
            (-fall * images, drift.least_gap(fitted.held_out.groups) * images),
            (fall * images, _LESS_NOVEL * images),
            (int(new["unfamiliar"].sum()) - unfamiliar, _MORE_UNFAMILIAR * images),
            (int(moved.sum()), _MOVED * images),
            (int((moved & new["accepted"]).sum()) if fitted.info.promises else 0, _MOVED * accepted),
        ]
        if any(changed > max(allowed, _FEWEST_CHANGED) for changed, allowed in changes):
            return step
    return None


def _worth_trying(probs: Tensor, tried: float) -> Iterator[float]:
    """Yield the steps above `tried`, except those near the last one, and fine ones that turn hardly anything into 0."""
    for step in STEPS:
        if step > 2 * tried and (step >= _COARSE or (probs < step / 2).sum() > _ZEROED * probs.numel()):
            yield (tried := step)
