"""`surefoot.audit` of a YOLO against Ultralytics' own `val`, on a few images and on ten times as many.

    python benchmarks/yolo_audit.py [--images 10] [--keep FOLDER]

The model is YOLO11n with 80 classes and random weights, since no trained one is downloaded. Its last layers are scaled
so that it finds a plausible number of boxes: about 65 an image after NMS, of which about 12 score over 0.3. The
images are generated JPEGs of 480 x 640, labelled with some of the model's own boxes. `--keep` leaves them in a folder.

Both sides run on the CPU at size 640 and keep boxes down to a score of 0.001. `val` draws no plots, reuses its cache
of the labels, and pads the images to 512 x 672 as it always does. It gives bare values of AP, precision and recall. We
also fit a temperature, measure both methods with intervals, make a guard and write the report. No shift is applied.

Each runs as a command, start-up included, and as a call in a process that has made one before. Times are CPU seconds,
so set OMP_NUM_THREADS=1 to keep out the time that threads spend waiting for each other.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from timing import show

import surefoot
from surefoot.core.metric import LAST_RESULT

SIZE, NAMES = (640, 480), {number: f"class {number}" for number in range(80)}
SCORES_ABOVE = {0.001: 400, 0.3: 12}  # how many of an image's scores lie above each of these, before NMS
OURS = {"methods": "vanilla,vanilla+temperature", "shifts": "none", "device": "cpu"}
THEIRS = {"imgsz": 640, "device": "cpu", "plots": False, "verbose": False}


def offline_library(folder):
    """Ultralytics' YOLO class. Neither this process nor its children send usage data or download a font."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(folder))
    from ultralytics import YOLO, settings
    from ultralytics.utils import USER_CONFIG_DIR

    settings.update(sync=False, runs_dir=str(folder / "runs"))
    (USER_CONFIG_DIR / "Arial.ttf").touch()
    return YOLO


def picture(seed):
    """Patches of colour at several scales."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in (4, 16, 96))
    return np.mean([layer.resize(SIZE, Image.Resampling.BICUBIC) for layer in layers], 0).astype(np.uint8)


@torch.no_grad()
def write_model(yolo, file):
    torch.manual_seed(0)
    network = yolo("yolo11n.yaml").model.train()
    for layer in network.modules():
        layer.momentum = 1.0  # so that one batch sets the statistics of every BatchNorm
    head, images = network.model[-1], torch.tensor(np.stack([picture(n) for n in range(8)])).permute(0, 3, 1, 2) / 255
    for branch in head.cv3:
        branch[-1].bias.zero_()
    ranked = network(images)["scores"].flatten().sort(descending=True).values
    low, high = (ranked[len(images) * rank] for rank in SCORES_ABOVE.values())
    new_low, new_high = torch.tensor(list(SCORES_ABOVE)).logit()
    for branch in head.cv3:
        branch[-1].weight *= (slope := (new_high - new_low) / (high - low))
        branch[-1].bias += new_low - slope * low
    network.names = NAMES
    torch.save({"model": network.eval().half(), "train_args": {"imgsz": 640}}, file)


def write_data(model, folder, images):
    """Each box becomes an object, slightly moved, with a chance that rises with its score."""
    (folder / "images").mkdir(parents=True), (folder / "labels").mkdir()
    random = np.random.default_rng(0)
    for number in range(images):
        Image.fromarray(picture(number)).save(file := folder / "images" / f"{number}.jpg", quality=90)
        boxes = model.predict(file, conf=0.001, **THEIRS)[0].boxes
        rows = np.column_stack([boxes.cls, boxes.xywhn])[random.random(len(boxes)) < 0.8 * boxes.conf.numpy() ** 0.7]
        rows[:, 3:] *= random.uniform(0.75, 1, (len(rows), 2))
        np.savetxt(folder / "labels" / f"{number}.txt", rows, "%g")
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": NAMES}))
    return folder / "data.yaml"


def cpu_seconds(*contenders, repeats=2):
    """The least time of each, with that of its child processes. They take turns."""

    def seconds(work):
        LAST_RESULT.clear()  # or a repeat would find its AP ready
        start = sum(os.times()[:4])
        work()
        return sum(os.times()[:4]) - start

    times = [list(map(seconds, contenders)) for _ in range(repeats)]
    return map(min, zip(*times, strict=True))


def compare(yolo, model, data, case, scratch):
    runs = (tempfile.mkdtemp(dir=scratch) for _ in count())  # a second run into one folder would find its cache
    run = partial(subprocess.run, check=True, capture_output=True)
    flags = [word for name, value in OURS.items() for word in (f"--{name}", value)]
    script = f"from ultralytics import YOLO; YOLO({model!r}).val(data={data!r}, **{THEIRS})"
    ours, theirs = cpu_seconds(
        lambda: surefoot.audit(model, data, out=next(runs), progress=False, **OURS),
        lambda: yolo(model).val(data=data, **THEIRS),
    )
    show(f"{case}, as a call", ours, "Ultralytics' val", theirs)
    ours, theirs = cpu_seconds(
        lambda: run([sys.executable, "-m", "surefoot", "audit", model, data, "--out", next(runs), *flags]),
        lambda: run([sys.executable, "-c", script]),
    )
    show(f"{case}, as a command", ours, "Ultralytics' val", theirs)


def main(images, folder, scratch):
    yolo, model = offline_library(scratch), folder / "best.pt"
    folder.mkdir(parents=True, exist_ok=True)
    write_model(yolo, model)
    for place, number in ((folder / "few", images), (folder, 10 * images)):
        compare(yolo, str(model), str(write_data(yolo(model), place, number)), f"{number:,} images", scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--keep", type=lambda name: Path(name).resolve(), help="a new folder for the model and data")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(given.images, given.keep or Path(name) / "data", Path(name))
