"""Tiny segmenters whose answers are known, and files for them."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import surefoot


class Threshold(nn.Module):
    """Class k where a pixel's mean is nearest to levels[k]."""

    def __init__(self, levels=(0.1, 0.5, 0.9), channels=1, dimensions=2, sharpness=40.0, stride=1):
        super().__init__()
        levels = torch.tensor(levels)
        self.conv = (nn.Conv2d, nn.Conv3d)[dimensions - 2](channels, len(levels), 1, stride)
        with torch.no_grad():
            self.conv.weight[:] = (2 * sharpness * levels / channels).view(-1, *[1] * (dimensions + 1))
            self.conv.bias[:] = -sharpness * levels**2

    def forward(self, images):
        return self.conv(images)


def blocks(seed, size, classes=3):
    """A mask of 4-pixel blocks."""
    coarse = np.random.default_rng(seed).integers(classes, size=[-(-side // 4) for side in size])
    return np.kron(coarse, np.ones([4] * len(size), int))[tuple(map(slice, size))].astype(np.uint8)


def photograph(mask, seed=0, noise=0.12):
    return (0.1 + 0.4 * mask + noise * np.random.default_rng(seed).normal(size=mask.shape)).clip(0, 1)


def save(path, array, palette=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    if palette:
        image.putpalette(bytes(np.random.default_rng(0).integers(256, size=768, dtype=np.uint8)))
    image.save(path)


def write_set(root, sizes=((16, 24),) * 6, images="images", masks="masks", noise=0.12, seed=0):
    """The images as (1, height, width) floats, and the masks."""
    pairs = []
    for number, size in enumerate(sizes):
        mask = blocks(seed + number, size)
        pixels = (photograph(mask, number, noise) * 255).round().astype(np.uint8)
        save(root / images / f"{number}.png", pixels)
        save(root / masks / f"{number}.png", mask)
        pairs.append((torch.from_numpy(pixels)[None] / 255, torch.from_numpy(mask)))
    return pairs


def audit(model, data, task=None, **options):
    settings = {f"task.{key}": value for key, value in (task or {}).items()}
    usual = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False, "settings": settings}
    return surefoot.audit(model, data, **usual | options)


def scored(pairs):
    """The metrics of (logits, mask) pairs, an image each."""
    scorer = surefoot.Scorer()
    for logits, mask in pairs:
        scorer.update(logits[None], mask[None])
    return scorer.compute()
