"""Shifting a batch, with its targets."""

from dataclasses import replace

import torch

from surefoot.core.images import Batch
from surefoot.core.shift import Shift
from surefoot.core.task import Task
from surefoot.shifts.catalogue import apply_shift
from surefoot.shifts.scales import intensity_range


def shifted(task: Task, batch: Batch, shift: Shift, strength: float) -> Batch:
    """Shifts act on [0, 1]. An image in other intensities is mapped there and back."""
    assert batch.images is not None
    low, high = intensity_range(batch.images)
    images, warp = apply_shift(shift, (batch.images - low).div_(high - low), strength, batch.seeds)
    targets = task.warp(batch.targets, warp) if warp else batch.targets
    return replace(batch, images=torch.addcmul(low, images, high - low), targets=targets)
