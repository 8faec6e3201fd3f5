"""An audit of ResNet-18 at 224 pixels: where its time goes, and the same comparison scripted with torch-uncertainty.

    python benchmarks/audit.py [PHOTOS] [--images N] [--compared N]

PHOTOS has a folder for each ImageNet class, and then timm's weights are downloaded. Without it, JPEGs are generated and
the weights are random. Each side is timed as a whole fresh process, start-up included.

Both compare vanilla, a temperature and 20 passes of dropout after the last two blocks, on the clean images and under
three shifts at three strengths. The script loops a DataLoader for each method and fits its temperature on the test
images; it computes six metrics. surefoot cross-fits, and also makes intervals, a guard and the report.
The script is slow, so the two meet on `--compared` images. The split is also shown for `--images`.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from stopwatch import Stopwatch
from timing import DEVICE, ON_GPU, show

METHODS = ("vanilla", "vanilla+temperature", "dropout-inference")
PASSES, RATE, PLACES = 20, 0.1, ("layer4.0", "layer4.1")
SHIFTS = {"noise": (0.05, 0.1, 0.2), "blur": (0.2, 0.4, 0.8), "rotation": (15, 30, 60)}
WEIGHTS = "resnet18.a1_in1k"
PARTS = {
    "network": ["predictors.sampling.sampler:Sampler._sample"],
    "setting up and timing networks": ["predictors.sampling.sampler:Sampler.set_up", "engine.building.timing:_time"],
    "opening the model and the data": ["engine.runs:_run_model"],
    "decoding": ["data.loader:Loader.batches"],
    "shifts": ["engine.evaluate:shifted"],
    "calibrating, metrics, intervals": ["engine.runs:run_experiment"],
    "guard": ["engine.experiment:guard_method", "engine.experiment:fit_guard", "engine.runs:deploy"],
    "report and files": ["engine.experiment:assemble", "results:Results.save"],
}


def network(pretrained):
    import timm

    return timm.create_model(WEIGHTS, pretrained=pretrained).eval()


def ours(photos, pretrained, out):
    import surefoot

    stopwatch = Stopwatch(PARTS)
    options = {"methods": METHODS, "shifts": SHIFTS, "dropout": RATE, "dropout_at": PLACES, "passes": PASSES}
    surefoot.audit(network(pretrained), photos, **options, shift_limit=sys.maxsize, out=out, progress=False)
    print(json.dumps(stopwatch.seconds))


def scripted(photos, pretrained, out):
    import copy

    import timm
    import torch
    from peer_metrics import measure
    from torch import nn
    from torch.utils.data import DataLoader
    from torch_uncertainty.methods import mc_dropout
    from torch_uncertainty.post_processing import TemperatureScaler
    from torchvision import datasets
    from torchvision.transforms import Compose, functional

    logging.disable(logging.ERROR)  # an untrained network gives a temperature that torch-uncertainty remarks on
    model = network(pretrained).to(DEVICE)
    *before, normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(model)).transforms
    shifts = {
        "noise": lambda image, strength: (image + strength * torch.randn_like(image)).clamp(0, 1),
        "blur": lambda image, strength: functional.gaussian_blur(image, 2 * round(21 * strength) + 1, 7 * strength),
        "rotation": lambda image, strength: functional.rotate(image, strength, functional.InterpolationMode.BILINEAR),
    }
    changes = [[], *([partial(shifts[name], strength=each)] for name in SHIFTS for each in SHIFTS[name])]
    # On a CPU, small batches suit the cache, and loader workers would only compete with the network for the cores.
    loading = {"batch_size": 64, "num_workers": os.cpu_count(), "pin_memory": True} if ON_GPU else {"batch_size": 4}
    loaders = [
        DataLoader(datasets.ImageFolder(photos, Compose([*before, *change, normalise]), allow_empty=True), **loading)
        for change in changes
    ]
    scaler, dropped = TemperatureScaler(model, device=DEVICE), copy.deepcopy(model)
    scaler.fit(loaders[0], progress=False)
    for name in PLACES:
        dropped.set_submodule(name, nn.Sequential(dropped.get_submodule(name), nn.Dropout2d(RATE)))
    for method in (model, scaler.eval(), mc_dropout(dropped, PASSES, on_batch=False).eval()):
        for loader in loaders:
            measure(method, loader, 1000)


def lay_out(source, count, folder):
    """So many images, in a folder for each of the 1,000 classes."""
    import numpy as np
    from PIL import Image

    names = sorted(each.name for each in source.iterdir()) if source else [f"{number:03}" for number in range(1000)]
    for name in names:
        (folder / name).mkdir(parents=True)
    random = np.random.default_rng(0)
    for path in random.permutation(sorted(source.glob("*/*")))[:count] if source else ():
        shutil.copy(path, folder / path.parent.name)
    for number in () if source else range(count):
        blobs = Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8))
        blobs.resize((500, 375), Image.Resampling.BICUBIC).save(folder / names[number % 1000] / f"{number}.jpg")
    return folder


def in_new_process(side, photos, pretrained):
    """The seconds that it took, and what it printed."""
    with tempfile.TemporaryDirectory() as out:
        call = f"import audit; audit.{side.__name__}({str(photos)!r}, {pretrained}, {str(Path(out, 'run'))!r})"
        command, start = [sys.executable, "-W", "ignore", "-c", call], time.perf_counter()
        printed = subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE).stdout
        return time.perf_counter() - start, printed


def split(photos, pretrained, count):
    seconds, printed = in_new_process(ours, photos, pretrained)
    parts = {part: json.loads(printed).get(part, 0) for part in PARTS}
    parts["start-up: imports, weights, exit"] = seconds - sum(parts.values())
    print(f"an audit of {count} images: {seconds:.1f} s, {1 - parts['network'] / seconds:.0%} outside the network")
    for part, spent in parts.items():
        print(f"    {part:<36}{spent:7.2f} s {spent / seconds:6.1%}", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--images", type=int, default=0 if ON_GPU else 300, help="0 leaves this audit out")
    parser.add_argument("--compared", type=int, default=1000 if ON_GPU else 12, help="0 leaves the comparison out")
    arguments = parser.parse_args()
    source, pretrained = arguments.photos, arguments.photos is not None
    with tempfile.TemporaryDirectory() as scratch:
        if count := arguments.images:
            split(lay_out(source, count, Path(scratch, "many")), pretrained, count)
        if count := arguments.compared:
            seconds = split(few := lay_out(source, count, Path(scratch, "few")), pretrained, count)
            theirs, _ = in_new_process(scripted, few, pretrained)
            show(f"an audit of ResNet-18, 10 x {count} images", seconds, "torch-uncertainty", theirs)
