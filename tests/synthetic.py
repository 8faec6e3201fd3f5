"""Small, seeded inputs that several test files share."""

import csv

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ("blue", "green", "red")


def logits_and_labels(rows=2000, classes=5, sharpness=1.0, seed=0):
    """Labels are drawn from softmax(logits / sharpness), so a sharpness of 1 is calibrated."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, classes, generator=generator)
    return logits * sharpness, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def write_folders(root, per_class=20, seed=0, classes=CLASSES):
    """Noisy 12 x 12 images that lean towards their class's colour, though not always enough to tell."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            tint = rng.normal(100, 25, 3)
            tint[2 - CLASSES.index(name) if name in CLASSES else slice(None)] += 55
            pixels = (tint + rng.normal(0, 20, (12, 12, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{seed}-{number}.png")
    return root


def colour_net(seed=0, dropout=0.0, num_classes=3):
    """Untrained, but wired to answer with the strongest colour."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 12, 1), nn.ReLU()]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(12, num_classes))
    colour = (torch.arange(12)[:, None] % 3 == torch.arange(3)).float()
    with torch.no_grad():
        net[0].weight.mul_(0.1).add_(colour[..., None, None])
        net[3].weight.mul_(0.1).add_(torch.eye(12)[..., None, None])
        net[8].weight.copy_(8 * colour.T.flip(0)[:num_classes])
        for layer in (net[0], net[3], net[8]):
            layer.bias.zero_()
    return net.eval()


def read_metrics(run):
    """metrics.csv as {(method, dataset, shift, strength, metric): (value, low, high)}."""
    with (run / "metrics.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["method", "dataset", "shift", "strength", "metric", "value", "low", "high"]
    return {tuple(row[:5]): tuple(float(cell) if cell else None for cell in row[5:]) for row in rows}
