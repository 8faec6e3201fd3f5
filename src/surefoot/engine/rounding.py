"""Measures how coarsely a classifier's saved probabilities may be rounded before its guard answers them otherwise."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR
from surefoot.core.columns import join_on_host
from surefoot.core.seeds import reseed
from surefoot.data.saved.rounding import FORMATS, beyond, floor_of, rounded
from surefoot.engine.fit_guard import FittedGuard
from surefoot.guard import drift
from surefoot.tasks.postprocessor import decide

_FEWEST_IMAGES, _MOST_IMAGES, _MOST_LOGITS = 300, 1000, 1 << 17
_COARSE, _ZEROED = 4e-4, 0.01  # a finer format is tried only if it turns this share of the probabilities into 0
_FEWEST_CHANGED = 5  # images; fewer may change by chance
_MORE_UNFAMILIAR = 0.02  # the share of all images by which rounding may raise those that are called unfamiliar
_LESS_NOVEL = 0.2  # the fall in novelty, as a gap between distributions, from which unknown images may slip through
_MOVED = 0.05  # the share of decisions that may change
_MORE_ACCEPTED = 0.03  # the share by which the answers under a promise may grow. The added ones are wrong most often.


@torch.inference_mode()
def too_coarse(fitted: FittedGuard, reading: Mapping[str, Any]) -> list[str]:
    """Return the formats that measurably change what the guard does with held-out outputs.

    Rounding turns the smallest probabilities into 0, and the gate compares those. It also moves answers across
    the guard's thresholds.
    """
    if fitted.pipeline.embedder is not None:  # Its gate compares embeddings, which are slow to compute again.
        return []
    # Rows that hold the top class only end in that class's number, which is no logit.
    first = fitted.pipeline.uncalibrated(fitted.held_out.first(), {})
    width = first.logits.shape[1]
    loader, most = fitted.held_out, min(_MOST_IMAGES, max(_FEWEST_IMAGES, _MOST_LOGITS // width))
    order = reseed(loader.seeds, "part").argsort()
    order = order[loader.folds[order].argsort(stable=True)]  # Each further fold would take a batch of its own.
    batches = list(loader.batches(torch.zeros(len(loader), dtype=torch.bool).index_fill_(0, order[:most], True)))

    # A gate must not have seen the images. Otherwise the guard's own fit is tried, since its threshold may lie between
    # two values that are tied many times, where a fold's calibrator would put them on the same side.
    has_gate = len(fitted.pipeline.familiar_novelty) > 0
    final = replace(fitted.pipeline, stages=fitted.pipeline.stages[:-1])

    def coarser(saved: Tensor, name: str) -> Tensor:
        probs = rounded(saved[:, :width].double().softmax(1), [name, *reading["precision"]])
        floor = probs.sum(1, keepdim=True).log() + (reading["floor"] or floor_of([name], width) or -FAR)
        return torch.cat([probs.log().where(probs > 0, floor).float(), saved[:, width:]], 1)

    def answers(name: str = "") -> dict[str, Tensor]:
        parts = []
        for fold, batch in batches:
            outputs = tuple(coarser(each, name) if name else each for each in batch.outputs or ())
            output = (fitted.method.pipelines[fold] if has_gate else final)(replace(batch, outputs=outputs))
            decision = decide(fitted.pipeline.stages[-1], output)
            novelty = torch.full_like(decision.confidence, -FAR) if output.novelty is None else output.novelty
            parts.append({"accepted": decision.accepted, "unfamiliar": decision.unfamiliar, "novelty": novelty})
        return join_on_host(parts)

    own = answers()
    images, accepted, unfamiliar = len(own["accepted"]), int(own["accepted"].sum()), int(own["unfamiliar"].sum())
    probs = torch.cat([each[:, :width].softmax(1) for _, batch in batches for each in batch.outputs or ()])

    def matters(name: str) -> bool:
        if FORMATS[name].widest < _COARSE and (probs < FORMATS[name].smallest / 2).sum() <= _ZEROED * probs.numel():
            return False
        new = answers(name)
        moved = new["accepted"] != own["accepted"]
        changes = [
            (drift.gap(new["novelty"], own["novelty"]) * images if unfamiliar else 0, _LESS_NOVEL * images),
            (int(new["unfamiliar"].sum()) - unfamiliar, _MORE_UNFAMILIAR * images),
            (int(moved.sum()), _MOVED * images),
            (int((moved & new["accepted"]).sum()) if fitted.info.promises else 0, _MORE_ACCEPTED * accepted),
        ]
        return any(changed > max(allowed, _FEWEST_CHANGED) for changed, allowed in changes)

    names = [name for name, each in FORMATS.items() if width == 2 or not each.is_lone]
    if first.top_label is not None:  # the top class's probability is always one column
        names = [name for name in names if FORMATS[name].smallest == FORMATS[name].widest]
    names = sorted(beyond(names, reading["precision"]), key=lambda name: (FORMATS[name].smallest, FORMATS[name].widest))
    # The many fine decimals differ only in how much they turn into 0, so the finest one that matters is searched for.
    fine = [name for name in names if FORMATS[name].step == FORMATS[name].widest < _COARSE]
    refused = fine[bisect_left(fine, True, key=matters) :]
    for name in (name for name in names if name not in fine):
        if any(FORMATS[name].covers(FORMATS[each]) for each in refused) or matters(name):
            refused.append(name)
    return refused
