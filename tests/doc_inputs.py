"""Small stand-ins for the files and variables that the manual's examples name, made in the working directory."""

import io
import json
from pathlib import Path

import numpy as np
import pixel_toys
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from multilabel.tag_toys import logits_and_truth
from PIL import Image
from synthetic import CLASSES, colour_net, logits_and_labels, write_folders
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import surefoot
from surefoot.models.lenet import LeNet5

_BOX = [0.5, 0.5, 0.4, 0.4]


def make_inputs(words):
    """Whatever a command reads. `net.py` and its weights are a segmenter's where the images are scans."""
    segments = "scans/" in words
    if words[0] == "audit":
        for file in ("toy.py", "net.py"):
            source = "pixel_toys import Threshold" if segments else "synthetic import colour_net"
            Path(file).write_text(f"from {source} as build\n")
        for seed, file in enumerate(word for word in words if word.endswith((".pt", ".ckpt"))):
            torch.save((pixel_toys.Threshold() if segments else colour_net(seed)).state_dict(), file)
    if "--maps" in words:
        pixel_toys.write_set(Path("new"), masks="../unused", seed=9)
    for word in words:
        if word in _FILES and not Path(word).exists():
            _FILES[word](Path(word))


def python_names(example):
    """What an example takes for granted."""
    logits, labels = logits_and_labels(100, 3)
    scorer = surefoot.Scorer()
    scorer.update(logits=logits, labels=labels)
    make_inputs(["", "photos/", "strangers/"])
    for file in ("a.jpg", "b.jpg"):
        Image.new("RGB", (12, 12), "red").save(file)
    dataset, others = (ImageFolder(folder, ToTensor()) for folder in ("photos", "strangers"))
    for run in (run for run in ("run", "runs/mine") if f'load("{run}"' in example and not Path(run).exists()):
        # A built-in architecture, since a guard needs any other to be passed again.
        torch.save(_lenet().state_dict(), "lenet.pt")
        options = {"methods": "vanilla,vanilla+gate", "shifts": "none", "ood": "strangers", "progress": False}
        surefoot.audit("lenet5", "photos", weights="lenet.pt", mean=0, std=1, out=run, **options)
    masks = torch.randint(3, (2, 8, 8))
    return {
        **{
            "surefoot": surefoot,
            "scorer": scorer,
            "model": colour_net(),
            "MyNet": _lenet,
            "images": torch.rand(2, 3, 12, 12),
        },
        **{"dataset": dataset, "other_dataset": others, "z": torch.randn(2, 3, 8, 8), "masks": masks},
    }


def _lenet():
    return LeNet5(len(CLASSES))


def _manifest(path):
    files = sorted(write_folders(Path("listed"), 4).rglob("*.png"))
    path.write_text("file,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))


def _manifest_with_sites(path):
    files = sorted(write_folders(Path("visits"), 6).rglob("*.png"))
    rows = (f"{file},{file.parent.name},{'ab'[row % 2]},{20 + 3 * row}\n" for row, file in enumerate(files))
    path.write_text("file,label,site,age\n" + "".join(rows))


def _parquet(path):
    Image.new("RGB", (12, 12), "grey").save(encoded := io.BytesIO(), "png")
    pq.write_table(pa.table({"image": [{"bytes": encoded.getvalue(), "path": "grey.png"}] * 3}), path)


def _logits(path):
    logits, labels = logits_and_labels(200, 3, seed=len(path.name))
    np.savez(path, logits=logits, labels=labels, classes=["fine", "defect", "dust"])


def _tags(path):
    rows = np.column_stack(logits_and_truth(300, 2))
    np.savetxt(path, rows, "%g", delimiter=",", header="logit_cat,logit_dog,cat,dog", comments="")


def _member(path):
    logits, labels = logits_and_labels(100, 3)
    np.savetxt(path, logits * (1 + int(path.stem[-1])), delimiter=",", header="logit_0,logit_1,logit_2", comments="")
    np.savetxt("labels.csv", labels, "%d", header="label", comments="")


def _saved_masks(path):
    path.mkdir()
    for number, (image, _) in enumerate(pixel_toys.write_set(Path())):
        np.savez(path / f"{number}.npz", logits=pixel_toys.Threshold()(image).detach())


def _yolo_truth(path):
    path.write_text("val: images/val\nnames: [person]\n")
    for number in range(12):
        pixel_toys.save(Path(f"images/val/{number}.png"), np.full((10, 10), number, np.uint8))
    _yolo_text(Path("labels/val"), lambda number: [[0, *_BOX]])


def _yolo_boxes(path):
    _yolo_text(path / "labels", lambda number: [[0, *_BOX, 0.9 - number / 50], [0, 0.1, 0.1, 0.1, 0.1, 0.4]])


def _yolo_text(folder, rows):
    folder.mkdir(parents=True)
    for number in range(12):
        np.savetxt(folder / f"{number}.txt", rows(number), "%g")


def _coco(path):
    boxes = [{"id": each, "image_id": each, "category_id": 1, "bbox": [2, 2, 5, 5]} for each in range(1, 7)]
    images = [{"id": each, "file_name": f"{each}.png", "width": 10, "height": 10} for each in range(1, 7)]
    truth = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "person"}]}
    Path("instances.json").write_text(json.dumps(truth))
    path.write_text(json.dumps([box | {"score": 0.8} for box in boxes]))


_FILES = {
    **dict.fromkeys(("photos/", "test/"), lambda path: write_folders(path, 4)),
    "train/": lambda path: write_folders(path, 4, seed=1),
    "new/": lambda path: write_folders(path, 1, seed=2),
    "strangers/": lambda path: write_folders(path, 4, seed=3, classes=("grey",)),
    "test.csv": _manifest,
    "tags.csv": _tags,
    "visits.csv": _manifest_with_sites,
    "sketches.parquet": _parquet,
    **dict.fromkeys(("test.npz", "outputs.npz", "strangers.npz"), _logits),
    **dict.fromkeys(("seed0.csv", "seed1.csv", "seed2.csv"), _member),
    "scans/": pixel_toys.write_set,
    "outputs/": _saved_masks,
    "data.yaml": _yolo_truth,
    **dict.fromkeys(("runs/detect/predict", "runs/detect/predict2"), _yolo_boxes),
    "results.json": _coco,
}
