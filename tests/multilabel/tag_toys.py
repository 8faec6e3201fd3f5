"""A multi-label problem that is small enough for tests: an image shows any of three colours, each in its own band."""

import numpy as np
import torch
from PIL import Image
from torch import nn

LABELS = ("blue sky", "green", "red")  # in sorted order, which is the reverse of the channels'


def logits_and_truth(images, labels=6, seed=0, sharpness=2.0, offsets=0.0):
    """Outputs that are calibrated once they are divided by `sharpness`, after `offsets` are taken away."""
    generator = torch.Generator().manual_seed(seed)
    calibrated = 2.5 * torch.randn(images, labels, generator=generator) - torch.linspace(1, 5, labels)
    return sharpness * calibrated + offsets, torch.bernoulli(calibrated.sigmoid(), generator=generator).bool()


def pixels_and_truth(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    truth = torch.rand(count, 3, generator=generator) < 0.4
    level = 0.3 + 0.4 * truth.flip(1) + 0.13 * torch.randn(count, 3, generator=generator)
    pixels = level[..., None, None] + 0.05 * torch.randn(count, 3, 8, 8, generator=generator)
    return (pixels.clamp(0, 1) * 255).round().byte(), truth


def tagger(seed=0, sigmoid=False):
    """Each label's logit rises with the mean of its channel."""
    generator = torch.Generator().manual_seed(seed)
    hidden, last = nn.Linear(3, 3), nn.Linear(3, 3)
    with torch.no_grad():
        hidden.weight.copy_(torch.eye(3).flip(0))
        hidden.bias.zero_()
        last.weight.copy_(40 * torch.eye(3) + torch.randn(3, 3, generator=generator))
        last.bias.fill_(-20)
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), hidden, nn.ReLU(), last
    return nn.Sequential(*layers, *[nn.Sigmoid()] * sigmoid).eval()


def write_images(folder, pixels):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number:03}.png" for number in range(len(pixels))]
    for name, image in zip(names, pixels, strict=True):
        Image.fromarray(np.array(image.permute(1, 2, 0))).save(folder / name)
    return names


def listed(truth, names=LABELS):
    return [[name for name, has in zip(names, row, strict=True) if has] for row in truth.tolist()]
