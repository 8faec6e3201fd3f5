"""Every verb for each task, on a tiny and a large input, from the command line and from Python. It has no peer.

    python benchmarks/verbs.py [--tasks detection] [--scale 0.2]

A command is timed as a whole process. A call is timed in a fresh process that has imported surefoot, torchvision and
timm, and is split into the network's passes and training, and all else. The images are generated, the weights random.
`audit` and `study` (one epoch) compare vanilla and 20 passes of late dropout, clean and under noise; `audit` also
fits a temperature.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import generated
import numpy as np
import torch
from stopwatch import Stopwatch

import surefoot

TINY = 10
# The network, its classes, the images' zoom, and how many make a large input.
TASKS = {
    "classification": ("timm:resnet18", generated.CLASSES, 2, 1000),
    "segmentation": ("torchvision:lraspp_mobilenet_v3_large", generated.SEGMENTED, 3, 100),
    "detection": ("torchvision:ssdlite320_mobilenet_v3_large", 21, 4, 100),
}
COMPARED = {
    "shifts": "noise=0.1",
    "dropout.p": 0.1,
    "dropout.where": "late-blocks",
    "model.mean": 0.5,
    "model.std": 0.25,
}
AUDITED = "vanilla,vanilla+temperature,dropout-inference"
NETWORK = ["predictors.sampling.sampler:Sampler._sample", "methods.accumulation:Accumulator.__call__"]
PARTS = {
    "network": NETWORK,
    "setting up": ["predictors.sampling.sampler:Sampler.set_up", "engine.building.timing:_time"],
}


def write_weights(name, classes, side):
    import timm
    from torchvision.models import get_model

    torch.manual_seed(0)
    source, _, model = name.partition(":")
    make = timm.create_model if source == "timm" else get_model
    network = make(model, num_classes=classes, **({} if source == "timm" else {"weights_backbone": None}))
    # Without running statistics, the signal fades to nothing.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 8, 8), side)
    network.head(list(network.backbone(images).values())) if "ssd" in model else network(images)
    torch.save(network.state_dict(), "weights.pt")


def write_outputs(task, truth, count, classes, side, random):
    """The arguments of `score`."""
    if task == "classification":
        np.savez("saved.npz", logits=random.normal(size=(count, classes)), labels=np.arange(count) % classes)
        return "saved.npz", None
    if task == "segmentation":
        Path("saved").mkdir()
        for number in range(count):
            np.savez(f"saved/{number}.npz", logits=random.standard_normal((classes, side, side), np.float32))
        return "saved", str(truth / "masks")
    objects = json.loads(truth.read_text())["annotations"]
    Path("saved.json").write_text(json.dumps([each | {"score": random.random()} for each in objects * 3]))
    return "saved.json", str(truth)


def verbs(task, count):
    """Writes the inputs here. For each verb: the words of its command, and a function's name and arguments."""
    (model, classes, zoom, _), random = TASKS[task], np.random.default_rng(0)
    data, train = (getattr(generated, task)(Path(part), count, random, zoom) for part in ("test", "train"))
    side, images = {"classification": 64, "segmentation": 96, "detection": 80}[task] * zoom, "test/images"
    write_weights(model, classes, side)
    saved, truth = write_outputs(task, data, count, classes, side, random)
    settings = COMPARED | {"model.size": side}
    if task == "detection":
        Path("classes.txt").write_text("\n".join(["background", *(f"class {number}" for number in range(20))]))
        settings["model.classes"] = "classes.txt"
    Path("study.toml").write_text(
        'methods = ["vanilla", "dropout-inference"]\n'
        f'model = {{ name = "{model}", weights = ["weights.pt"] }}\ntraining = {{ epochs = 1, batch_size = 8 }}\n'
        f'data = {{ train = "{train}", test = "{data}", validation = 0.2 }}'
    )
    sets = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    images, kind = "test" if task == "classification" else images, "json" if task == "detection" else "onnx"
    return {
        "audit": (
            [model, str(data), "--weights", "weights.pt", "--methods", AUDITED, "--out", "run", *sets],
            (
                surefoot.audit,
                model,
                data,
                {"weights": "weights.pt", "methods": AUDITED, "settings": settings, "out": "a", "progress": False},
            ),
        ),
        "study": (
            ["study.toml", "--out", "studied", *sets],
            (surefoot.study, "study.toml", {"settings": settings, "out": "b", "progress": False}),
        ),
        "score": (
            [saved, *(["--truth", truth] if truth else []), "--out", "scored"],
            (surefoot.score, saved, truth, {"out": "c"}),
        ),
        "predict": (["run", images, "--csv", "answers.csv"], (predict, images, {})),
        "export": (["run", f"--{kind}", f"one.{kind}"], (export, {kind: f"other.{kind}"})),
    }


def predict(images):
    for _ in surefoot.Guard.load("run").stream(images):
        pass


def export(**file):
    surefoot.Guard.load("run").export(**file)


def timed_call(function, *arguments):
    """The seconds in all, and those in the network."""
    import timm  # noqa: F401

    stopwatch, start = Stopwatch(PARTS), time.perf_counter()
    function(*arguments[:-1], **arguments[-1])
    return time.perf_counter() - start, stopwatch.seconds["network"]


def measure(task, count):
    for verb, (words, call) in verbs(task, count).items():
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "surefoot", verb, *words], capture_output=True, text=True)
        command = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, network = process.submit(timed_call, *call).result()
        times = f"command {command:6.1f} s   call {seconds:6.1f} s, {network / seconds:4.0%} of it in the network"
        print(f"{task:<15}{verb:<8}{count:>6,} images   {times}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--scale", type=float, default=1, help="of the large inputs; 0 leaves them out")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        for count in filter(None, (TINY, round(TASKS[task][-1] * arguments.scale))):
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                measure(task, count)
