"""Images whose brightest colour is their class, and a network that knows it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import surefoot

CLASSES = ("ant", "bee", "cow")
LABELS = np.arange(36) % 3
_NOISE = np.random.default_rng(0).integers(0, 150, (36, 8, 8, 3))
PIXELS = (np.eye(3)[LABELS][:, None, None] * 40 + _NOISE).astype(np.uint8)
FLOATS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
LOGITS = 10 * FLOATS.mean((2, 3)) - 4
NLL = nn.functional.cross_entropy(LOGITS, torch.from_numpy(LABELS)).item()


class Colours(nn.Module):
    """It reads the last three channels. `end` is applied to its logits."""

    def __init__(self, end=lambda logits: logits, channels=3):
        super().__init__()
        self.conv, self.end = nn.Conv2d(channels, 3, 1), end
        self.conv.weight.data = 10 * torch.eye(channels)[-3:, :, None, None]
        self.conv.bias.data.fill_(-4)

    def forward(self, images):
        return self.end(self.conv(images).mean((2, 3)))


def class_folders(root, save=lambda pixels, path: Image.fromarray(pixels).save(path), suffix=".png"):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        save(pixels, root / CLASSES[label] / f"{number:02}{suffix}")
    return root


def audit(model, data=None, **options):
    data = torch.utils.data.TensorDataset(FLOATS, torch.from_numpy(LABELS)) if data is None else data
    quick = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False}
    return surefoot.audit(model, data, **quick | options)
