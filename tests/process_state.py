"""Makes each kind of library call, and prints as JSON what each one changed in the process. Run it in an empty folder.

The process starts as a user's would: torch and NumPy are imported, and a few settings are not the default ones.
"""

import ctypes
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile

MODEL = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))
"""
allocator_settings = []


class RecordingLibrary(ctypes.CDLL):
    """glibc cannot be asked for its allocator's settings, so the calls that would change them are recorded."""

    def __getattr__(self, name):
        if name == "mallopt":
            return lambda *arguments: allocator_settings.append(arguments)
        return super().__getattr__(name)


def state():
    backends, root = torch.backends, logging.getLogger()
    operators = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    operators += (backends.mkldnn, backends.mkldnn.conv, backends.mkldnn.matmul)
    return {
        "allocator": list(allocator_settings),
        "warning filters": [*map(str, warnings.filters), id(warnings.showwarning)],
        "precision": [*enumerate(each.fp32_precision for each in operators), torch.get_float32_matmul_precision()],
        "cuDNN": [backends.cudnn.allow_tf32, backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()],
        "torch's generator": [hash(torch.get_rng_state().numpy().tobytes())],
        "NumPy's generator": [hash(np.random.get_state()[1].tobytes()), np.random.get_state()[2]],
        "Python's generator": [hash(random.getstate())],
        "threads": [torch.get_num_threads(), torch.get_num_interop_threads()],
        "modes": [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), str(torch.get_default_dtype())],
        "logging": [root.level, root.manager.disable, *map(str, root.handlers), str(logging.getLoggerClass())],
        "environment": sorted(os.environ.items()),
        "sys.path": list(sys.path),
        "streams and hooks": [*map(id, (sys.stdout, sys.stderr, sys.excepthook, threading.excepthook))],
        "folder": [str(Path.cwd())],
        "recursion": [sys.getrecursionlimit()],
        "collector": [gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()],
        "signals": [str(signal.getsignal(number)) for number in signal.Signals],
        "NumPy's errors": sorted(np.geterr().items()),
        "Pillow": [Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES],
    }


def calls():
    """Yields the name of each call after making it."""
    Path("code").mkdir()
    Path("code/model.py").write_text(MODEL)
    exec(MODEL, defined := {})
    network, images = defined["build"]().eval(), torch.rand(4, 3, 8, 8)
    torch.save(network.state_dict(), "weights.pt")
    logits, labels, maps = torch.randn(60, 3), torch.arange(60) % 3, torch.randn(2, 3, 8, 8)
    for number in range(24):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)).save(
            f"photos/{number % 2}/{number}.png"
        )
    Path("study.toml").write_text(
        'methods = ["vanilla"]\nshifts = "none"\nmodel = { name = "code/model.py:build", mean = 0, std = 1 }\n'
        'training = { epochs = 1 }\ndata = { train = "photos", test = 0.3, validation = 0.3 }'
    )
    np.savez("saved.npz", logits=logits, labels=labels)
    yield None

    import surefoot

    for name in surefoot.__all__:
        getattr(surefoot, name)
    yield "import"
    (scorer := surefoot.Scorer()).update(maps, maps.argmax(1))
    scorer.intervals()
    surefoot.fit_temperature(logits * 2, logits.argmax(1).where(labels > 0, 0))
    yield "Scorer"
    surefoot.MCDropout(surefoot.add_dropout(network, 0.2, "activations"), 3)(images)
    yield "MCDropout"
    surefoot.score(logits, labels, out="scored")
    yield "score"
    options = {"weights": "weights.pt", "mean": 0, "std": 1, "shifts": "noise=0.1", "progress": False}
    dropout = {"methods": "vanilla,dropout-inference", "dropout": 0.1, "dropout_at": "activations", "passes": 2}
    surefoot.audit("code/model.py:build", "photos", out="run", **options, **dropout)
    yield "audit"
    with suppress(surefoot.InputError):
        surefoot.audit("timm:resnet18", "photos", **options)  # the weights do not fit
    yield "an audit that raises"
    surefoot.study("study.toml", out="studied", progress=False)
    yield "study"
    with ThreadPoolExecutor(2) as pool:
        guards = list(pool.map(lambda _: surefoot.Guard.load("run", "code/model.py:build"), range(4)))
        list(pool.map(lambda guard: guard(images), guards * 5))
    yield "guards in two threads"
    with suppress(surefoot.InputError):
        guards[0](torch.full((1, 3, 8, 8), torch.nan))
    yield "a guard that raises"
    stream = guards[0].stream("photos")
    next(stream)
    yield "a stream that is half read"
    from surefoot.cli import main

    main(["score", "saved.npz", "--out", "commanded"])
    yield "cli.main"
    if "export" in sys.argv:
        guards[0].export(onnx="guard.onnx")
        yield "export"


if __name__ == "__main__":
    ctypes.CDLL = RecordingLibrary
    torch.set_float32_matmul_precision("high")
    changes, before = {}, None
    for call in calls():
        after = state()
        if call:
            changed = (name for name in after if after[name] != before[name])
            changes[call] = {name: sorted(map(str, {*after[name]} ^ {*before[name]})) for name in changed}
        before = after
    print(json.dumps(changes))
