"""20 passes of MC dropout on DeepLabV3-ResNet-50, against the plain loop.

    python benchmarks/mc_dropout_segmentation.py [--side N] [--images N]

Dropout2d with p = 0.2 follows the backbone's last two bottlenecks, as in Vlasák (2022); the head's own dropout is on
too. Both contenders end with the mean probabilities of each pixel. Random weights take the same time as trained ones.
"""

import argparse

import torch
from timing import DEVICE, ON_GPU, best_seconds, show
from torch import nn
from torchvision.models.segmentation import deeplabv3_resnet50

from surefoot import MCDropout, add_dropout

PASSES, RATE = 20, 0.2
SITES = ("backbone.layer4.1", "backbone.layer4.2")


def plain_loop(model):
    for name in SITES:
        model.set_submodule(name, nn.Sequential(model.get_submodule(name), nn.Dropout2d(RATE)))
    for layer in model.eval().modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.train()
    return lambda images, passes=PASSES: sum(model(images)["out"].softmax(1) for _ in range(passes)) / passes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=512 if ON_GPU else 256)
    parser.add_argument("--images", type=int, default=4 if ON_GPU else 1)
    arguments = parser.parse_args()
    model = deeplabv3_resnet50(weights_backbone=None, num_classes=21).eval().to(DEVICE)
    images = torch.rand(arguments.images, 3, arguments.side, arguments.side, device=DEVICE)
    sample, loop = MCDropout(add_dropout(model, RATE, SITES), PASSES), plain_loop(model)
    with torch.inference_mode():
        sample(images), loop(images, 1)
        ours, theirs = best_seconds(lambda: sample(images), lambda: loop(images), repeats=2, warm_up=False)
    show(f"DeepLabV3, {len(images)} image(s) of {arguments.side} x {arguments.side}", ours, "the plain loop", theirs)
