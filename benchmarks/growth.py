"""Time and peak memory of each task's audit, on a usual number of images and on ten times as many.

    python benchmarks/growth.py [--tasks classification detection] [--scale 0.2]

Each audit runs in a process of its own, from files, with the usual methods, one shift, unknown images and a report.
The networks are tiny, so that they hide nothing of what surrounds them. Start-up is not timed.
Batches and the samples that stages are fitted on have upper bounds, which a smaller --scale does not reach.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from generated import BOXES, CLASSES, SEGMENTED, classification, detection, segmentation

TASKS = {"classification": (classification, 5000), "segmentation": (segmentation, 100), "detection": (detection, 500)}


def model_for(task):
    """The model, and what `audit` must be told of it."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    if task == "classification":
        layers = nn.Conv2d(3, 16, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 512), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(512, CLASSES)), {"size": 64}
    if task == "segmentation":
        layers = nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU()
        return nn.Sequential(*layers, nn.Conv2d(8, SEGMENTED, 1)), {"size": 96}
    cells, scorer = torch.arange(BOXES), nn.Sequential(nn.AdaptiveAvgPool2d(10), nn.Conv2d(3, 1, 1))
    near = torch.stack([cells % 10, cells // 10], dim=1) * 8.0

    def a_box_in_each_cell(images):
        # As with a real detector, most scores are low: some 15 boxes an image pass the threshold. AP takes all 100.
        scores = (nn.functional.layer_norm(scorer(torch.stack(list(images))).flatten(1), [BOXES]) - 1.9).sigmoid()
        return [(torch.cat([near, near + 8], dim=1), each, cells % 20) for each in scores]

    return a_box_in_each_cell, {"classes": [f"class {number}" for number in range(20)]}


def audit(task, data, unknown, out):
    """Seconds, and the peak in MB."""
    from surefoot import audit

    (model, stated), start = model_for(task), time.perf_counter()
    audit(model, data, ood={"unknown": unknown}, shifts="noise=0.1", mean=0, std=1, out=out, progress=False, **stated)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return time.perf_counter() - start, peak


def measure(task, count):
    write, random = TASKS[task][0], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        sets = write(Path(scratch, "known"), count, random), write(Path(scratch, "unknown"), count // 4, random)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(audit, task, *sets, Path(scratch, "run")).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of images")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        count = round(TASKS[task][1] * arguments.scale)
        (seconds, peak), (more_seconds, higher_peak) = measure(task, count), measure(task, 10 * count)
        times = f"{seconds:.1f} and {more_seconds:.1f} s ({more_seconds / seconds:.1f} times)"
        peaks = f"{peak:.0f} and {higher_peak:.0f} MB ({higher_peak / peak - 1:+.0%})"
        print(f"{task}, {count:,} and {10 * count:,} images: {times}; {peaks}", flush=True)
