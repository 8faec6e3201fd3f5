"""Shifting a batch, with its targets."""

from dataclasses import replace

import torch

from surefoot.core.images import Batch
from surefoot.core.shift import Shift
from surefoot.core.task import Task
from surefoot.shifts.catalogue import apply_shift


def shifted(task: Task, batch: Batch, shift: Shift, strength: float) -> Batch:
    """Shifts act on [0, 1]. An image in other intensities is mapped there and back."""
    assert batch.images is not None
    low, high = (bound.view(-1, *[1] * (batch.images.dim() - 1)) for bound in batch.images.flatten(1).aminmax(dim=1))
    low, high = low.clamp(max=0), high.clamp(min=1)
    images, warp = apply_shift(shift, (batch.images - low).div_(high - low), strength, batch.seeds)
    targets = task.warp(batch.targets, warp) if warp else batch.targets
    return replace(batch, images=torch.addcmul(low, images, high - low), targets=targets)
