"""20 passes of MC dropout on one image (eight on a GPU), merged into boxes, against a loop over the whole detector.

    python benchmarks/mc_dropout_detection.py ssd300     (random weights; dropout after fc6 and fc7)
    python benchmarks/mc_dropout_detection.py detr       (downloads DETR; its own dropout, all through its transformer)
    python benchmarks/mc_dropout_detection.py detr-late  (inserted after its last two decoder layers)
    python benchmarks/mc_dropout_detection.py yolo11n    (or yolov8s; random weights, 80 classes; at late-blocks)

The loop runs the same weights with the same dropout in inference mode, and is not charged for decoding or merging.
For a YOLO it runs Ultralytics' own network, with its BatchNorms folded as they are when that library predicts.
"""

import argparse
from functools import partial

import torch
from timing import DEVICE, ON_GPU, best_seconds, show
from torch import nn

from surefoot.core.devices import to_cpu
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_detector
from surefoot.models.sources.yolo.library import import_library
from surefoot.predictors.dropout import add_dropout, dropout_sites
from surefoot.predictors.sampling.sampler import Sampler
from surefoot.tasks.detection.models.adapters import SsdAdapter, TransformerAdapter
from surefoot.tasks.detection.models.merging import Merger
from surefoot.tasks.detection.models.yolo import YoloAdapter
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


def yolo(name):
    original = import_library().DetectionModel(f"{name}.yaml", verbose=False).eval()
    loaded = load_detector(ModelOptions(), original)
    places = dropout_sites(loaded.module, "late-blocks")
    ours = YoloAdapter(add_dropout(loaded.module, 0.1, places), Preprocess(), loaded.framing, masks=False)
    theirs = add_dropout(original.fuse(verbose=False), 0.1, places).to(DEVICE)
    for place in places:
        theirs.get_submodule(place).training = True
    return ours, (480, 640), tuple(range(80)), theirs


@torch.inference_mode()
def main(case, size):
    cases = {"ssd300": ssd300, "detr": partial(detr, late=False), "detr-late": partial(detr, late=True)}
    network, usual, numbers, *own = cases.get(case, partial(yolo, case))()
    network, image = network.to(DEVICE), torch.rand(8 if ON_GPU else 1, 3, *(size or usual), device=DEVICE)
    sampler, merger = Sampler(network, PASSES), Merger(numbers, DetectionOptions())
    for module in network.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    merger.shortlists(sampler(image))
    plain = own[0] if own else network
    plain(image)
    (ours,) = best_seconds(lambda: merger.boxes(to_cpu(merger.shortlists(sampler(image)))), repeats=2, warm_up=False)
    (loop,) = best_seconds(lambda: [plain(image) for _ in range(PASSES)], repeats=1, warm_up=False)
    show(f"{case}, {PASSES} passes, {image.shape[2]} x {image.shape[3]}", ours, "plain loop", loop)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=["ssd300", "detr", "detr-late", "yolo11n", "yolov8s"])
    parser.add_argument("--size", type=int, nargs=2, help="height and width of the image")
    arguments = parser.parse_args()
    for each in arguments.cases:
        main(each, arguments.size)
