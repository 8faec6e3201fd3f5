"""The peak memory of an audit of ResNet-18 (1,000 classes), on some images and on ten times as many."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

AUDIT = "audit timm:resnet18.a1_in1k {photos} --out {run} --methods vanilla,vanilla+temperature --shifts noise=0.1"


def write_photos(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 1000) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).resize((256, 256)).save(path)


def peak_megabytes(count):
    with tempfile.TemporaryDirectory() as scratch:
        photos, run = Path(scratch, "photos"), Path(scratch, "run")
        write_photos(photos, count)
        arguments = [word.format(photos=photos, run=run) for word in AUDIT.split()]
        quiet = subprocess.DEVNULL
        child = subprocess.Popen([sys.executable, "-m", "surefoot", *arguments], stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, "the audit failed"
        return usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500)
    count = parser.parse_args().images
    few, many = peak_megabytes(count), peak_megabytes(10 * count)
    print(f"peak memory: {few:.0f} MB for {count:,} images, {many:.0f} MB for {10 * count:,}: {many / few - 1:+.0%}")
