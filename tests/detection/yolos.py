"""Tiny YOLOs with random weights, saved by Ultralytics itself, and labelled images on which they find something."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import surefoot
from surefoot.models.sources.yolo.library import import_library

NAMES = {0: "cell", 1: "clot"}
SIZE = 64
# Wide, tall, and smaller than the network's input. OpenCV and torch resize the first two to the very same bytes.
IMAGE_SIZES = ((128, 76), (52, 128), (64, 41))
BODY = [
    [-1, 1, "Conv", [8, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "C3k2", [16, False]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
    [[-1, 3], 1, "Concat", [1]],
    [-1, 1, "C2f", [16]],
]
HEADS = {
    "Detect": ["nc"],
    "Segment": ["nc", 32, 16],
    "Segment26": ["nc", 32, 16],
    "OBB": ["nc", 1],
    "OBB26": ["nc", 1],
    "Pose": ["nc", [2, 3]],
}


@cache
def library():
    """The library's YOLO class, imported as surefoot imports it, with its settings in a scratch folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_CONFIG_DIR", tempfile.mkdtemp())
        import_library()
    from ultralytics import YOLO

    return YOLO


def pixels(seed, size):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.BICUBIC)


def checkpoint(path, head="Detect", seed=0, **settings):
    """Save a YOLO whose scores and boxes vary with the image, and return its path."""
    last = [-1, 1, head, ["nc"]] if head == "Classify" else [[7, 4], 1, head, HEADS[head]]
    config = {"nc": len(NAMES), "reg_max": 3, "backbone": BODY, "head": [last], **settings}
    path.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    yolo = library()
    torch.manual_seed(seed)
    model = yolo(path.with_suffix(".yaml"))
    network = model.model.train()
    for name, layer in network.named_modules():
        layer.momentum = 1.0
        if isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and "proto" not in name:
            layer.weight.data *= 1 if "cv2" in name else 3
            layer.bias.data[:] = {"cv2": 2.5, "cv3": -1.5}.get(name.split(".")[2][-3:], 0)
    with torch.no_grad():
        network(torch.stack([torch.tensor(np.array(pixels(n, (SIZE, SIZE)))).permute(2, 0, 1) / 255 for n in range(8)]))
    network.names = NAMES
    torch.save({"model": network.eval().half(), "train_args": {"imgsz": SIZE}}, path)
    return path


def predictions(model, folder, **settings):
    """The library's own results for each image, as a user would get them."""
    model = library()(model) if isinstance(model, str | Path) else model
    return [model.predict(file, conf=0.001, verbose=False, **settings)[0] for file in sorted(folder.glob("images/*"))]


def images(folder, count=12, sizes=IMAGE_SIZES):
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        pixels(number, sizes[number % len(sizes)]).save(folder / "images" / f"{number:02}.png")
    return folder


def label(folder, results):
    """Label the images with some of the model's best answers, slightly moved. Return the data.yaml."""
    (folder / "labels").mkdir()
    for number, result in enumerate(results):
        if result.obb is not None:
            rows = torch.column_stack([result.obb.cls, result.obb.xyxyxyxyn.flatten(1)])
            rows = rows[((rows[:, 1:] > 0) & (rows[:, 1:] < 1)).all(1)]
        else:
            rows = torch.column_stack([result.boxes.cls, result.boxes.xywhn])
            rows = rows[(rows[:, 3:] > 0.05).all(1)]
        lines = (
            f"{int(row[0])} " + " ".join(f"{0.98 * value:.6f}" for value in row[1:]) for row in rows[:16:2].tolist()
        )
        (folder / "labels" / f"{number:02}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text(yaml.safe_dump({"val": "images", "names": NAMES}))
    return folder / "data.yaml"


def audit(model, data, **options):
    return surefoot.audit(model, data, **{"methods": "vanilla", "shifts": "none", "progress": False} | options)


def assert_same_boxes(answers, results, threshold=0.3):
    """The guard shows the boxes that the library gives from its threshold on, with their scores and classes."""
    assert sum(map(len, answers.score)) > len(results)
    for image, result in enumerate(results):
        found = result.boxes if result.obb is None else result.obb
        theirs = torch.column_stack([found.xyxy, found.conf, found.cls])[found.conf >= threshold].double()
        ours = torch.column_stack([answers.boxes[image], answers.score[image], answers.label[image]])
        assert ours.shape == theirs.shape
        gaps = ((ours[:, None] - theirs) / torch.tensor([100, 100, 100, 100, 1, 1])).abs().amax(-1)
        assert not len(ours) or max(gaps.amin(0).max(), gaps.amin(1).max()) < 1e-3
