"""20 passes of MC dropout on one image (eight on a GPU), merged into boxes, against a loop over the whole detector.

    python benchmarks/mc_dropout_detection.py ssd300     (random weights; dropout after fc6 and fc7)
    python benchmarks/mc_dropout_detection.py detr       (downloads DETR; its own dropout, all through its transformer)
    python benchmarks/mc_dropout_detection.py detr-late  (inserted after its last two decoder layers)

The loop runs the same weights with the same dropout in inference mode, and is not charged for decoding or merging.
"""

import argparse

import torch
from timing import DEVICE, ON_GPU, best_seconds, show
from torch import nn

from surefoot.core.devices import to_cpu
from surefoot.core.images import Preprocess
from surefoot.predictors.dropout import add_dropout
from surefoot.predictors.sampling.sampler import Sampler
from surefoot.tasks.detection.models.adapters import SsdAdapter, TransformerAdapter
from surefoot.tasks.detection.models.merging import Merger
from surefoot.tasks.detection.options import DetectionOptions

PASSES = 20


def ssd300():
    from torchvision.models.detection import ssd300_vgg16

    model = add_dropout(ssd300_vgg16(weights_backbone=None, num_classes=21), 0.3, "backbone.extra.0.7.[24]")
    return SsdAdapter(model, Preprocess()), (300, 300), (-1, *range(20))


def detr(late):
    from transformers import AutoModelForObjectDetection

    own = {"dropout": 0.0} if late else {}
    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50", **own)
    model = add_dropout(model, 0.1, "late-blocks") if late else model
    return TransformerAdapter(model, Preprocess(), None), (800, 1066), tuple(range(91))


@torch.inference_mode()
def main(case, size):
    network, usual, numbers = ssd300() if case == "ssd300" else detr(late=case == "detr-late")
    network, image = network.to(DEVICE), torch.rand(8 if ON_GPU else 1, 3, *(size or usual), device=DEVICE)
    sampler, merger = Sampler(network, PASSES), Merger(numbers, DetectionOptions())
    for module in network.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    merger.shortlists(sampler(image))
    network(image)
    (ours,) = best_seconds(lambda: merger.boxes(to_cpu(merger.shortlists(sampler(image)))), repeats=2, warm_up=False)
    (loop,) = best_seconds(lambda: [network(image) for _ in range(PASSES)], repeats=1, warm_up=False)
    show(f"{case}, {PASSES} passes, {image.shape[2]} x {image.shape[3]}", ours, "plain loop", loop)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=["ssd300", "detr", "detr-late"])
    parser.add_argument("--size", type=int, nargs=2, help="height and width of the image")
    arguments = parser.parse_args()
    for each in arguments.cases:
        main(each, arguments.size)
