"""What each fast path gains on a real verb: the time with that path switched off, over the time with all of them on.

    python benchmarks/ablations.py [audit] [guard] [pixels] [command] [--photos FOLDER] [--images N] [--repeats N]

The variants take turns in one process, and the best time of each counts. `--photos` has a folder for each ImageNet
class, and then timm's weights are downloaded. Without it, JPEGs are generated and the weights are random.
Argmax by pooling has no switch, so here the function that does it is replaced by one that calls `max`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pixel_metrics
import timm
import torch
from audit import lay_out, network
from timing import best_seconds
from torch.utils.data import TensorDataset

import surefoot

DROPOUT = {"methods": "vanilla,dropout-inference", "dropout": 0.1, "dropout_at": "late-blocks", "shifts": "noise=0.1"}


def against_top_class_by_max(logits):
    top, predicted = logits.max(1, keepdim=True)
    return torch.sub(logits, top, out=torch.empty(logits.shape)), predicted


def without(name):
    if name == "argmax by pooling":
        return patch("surefoot.metrics.categorical._against_top_class", against_top_class_by_max)
    return surefoot.no_fast_paths(name) if name else nullcontext()


def report(case, calls, repeats):
    """`calls` has a function for each name that is switched off, beginning with "" for none."""

    def variant(name):
        with without(name):
            calls[name]()

    usual, *others = best_seconds(*(partial(variant, name) for name in calls), repeats=repeats, warm_up=False)
    ratios = (f"{name} {seconds / usual:.2f}x" for name, seconds in zip(list(calls)[1:], others, strict=True))
    print(f"{case}: {usual:.2f} s. Without {', '.join(ratios)}", flush=True)


def audit(options):
    photos, model = lay_out(options.photos, options.images, Path("audited")), network(options.photos is not None)
    call = partial(surefoot.audit, model, photos, **DROPOUT, progress=False)
    case = f"audit of ResNet-18 with dropout, {options.images} images"
    report(case, dict.fromkeys(["", "winograd", "folding", "channels-last"], call), options.repeats)
    report(case, dict.fromkeys(["", "replay"], call), 1)  # slow, and never in doubt


def guard(options):
    small = TensorDataset(torch.randint(256, (20, 3, 32, 32), dtype=torch.uint8), torch.arange(20) % 2)
    images = torch.rand(16, 3, 224, 224)
    for name in ("resnet18", "mobilenetv2_100"):
        model, plain = timm.create_model(name, num_classes=2), {"methods": "vanilla", "shifts": "none"}
        surefoot.audit(model, small, mean=0.45, std=0.25, out=name, progress=False, **plain)
        # A guard checks its fast paths again whenever the switch changes, so each variant gets its own.
        calls = {off: partial(surefoot.Guard.load(name, model), images) for off in ("", "folding", "channels-last")}
        report(f"a guard of {name}, 16 images", calls, options.repeats + 2)


def pixels(options):
    call = partial(pixel_metrics.ours, [pixel_metrics.make_batch(19) for _ in range(4)])
    report(
        "Scorer, 8 maps of 19 x 384 x 768",
        dict.fromkeys(["", "argmax by pooling", "worker-threads"], call),
        options.repeats + 2,
    )


def command(options):
    photos, runs = lay_out(options.photos, options.images, Path("commanded")), count()
    torch.save(network(options.photos is not None).state_dict(), "weights.pt")
    flags = [word for key, value in DROPOUT.items() for word in (f"--{key.replace('_', '-')}", str(value))]
    words = [sys.executable, "-m", "surefoot", "audit", "timm:resnet18", photos, "--weights", "weights.pt", *flags]

    def run(off):
        environment = os.environ | {"SUREFOOT_NO_FAST_PATHS": off}
        subprocess.run([*words, "--out", f"run-{next(runs)}"], env=environment, check=True, stdout=subprocess.DEVNULL)

    calls = {off: partial(run, off) for off in ("", "allocator")}
    report(f"that audit as a command, {options.images} images", calls, options.repeats)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (audit, guard, pixels, command)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"only some of {', '.join(cases)}")
    parser.add_argument("--photos", type=lambda text: Path(text).resolve())
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for case in arguments.cases or cases:
            cases[case](arguments)
