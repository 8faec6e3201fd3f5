"""20 passes of MC dropout against torch-uncertainty and baal, and the passes that balanced masks save.

    python benchmarks/mc_dropout.py resnet18
    python benchmarks/mc_dropout.py mobilenet_v2
    python benchmarks/mc_dropout.py error PHOTOS     (a folder of photographs; downloads ResNet-18's weights)

Both peers get the same weights and dropout positions, inference mode, and each of their two ways of running the
passes (in a loop, where baal's cache works, or stacked in one batch). The fastest of the four is compared, on the
whole batch or on batches small enough for the cache, whichever is quicker.
"""

import argparse
import copy
import warnings
from functools import partial
from pathlib import Path

import torch
from timing import DEVICE, ON_GPU, best_seconds, show
from torch import nn

from surefoot.predictors.dropout import add_dropout, dropout_sites
from surefoot.predictors.sampling.sampler import Sampler

PASSES = 20
RATE = 0.1
SMALL_BATCH = 16 if ON_GPU else 4
PLACES = ("blocks", "late-blocks")


def with_dropout_layers(model, where):
    """The peers look for dropout modules, so they get one after each of our sites."""
    network = copy.deepcopy(model)
    for name in dropout_sites(model, where):
        network.set_submodule(name, nn.Sequential(network.get_submodule(name), nn.Dropout2d(RATE)))
    return network


def peers(network):
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule
    from baal.modelwrapper import ModelWrapper, TrainingArgs
    from torch_uncertainty.methods import mc_dropout

    def baal(stacked):
        cached = MCCachingModule(MCDropoutModule(copy.deepcopy(network))).eval()
        wrapper = ModelWrapper(cached, TrainingArgs(use_cuda=False, replicate_in_memory=stacked))
        return partial(wrapper.predict_on_batch, iterations=PASSES)

    return {
        "baal, cached loop": baal(False),
        "baal, stacked": baal(True),
        "torch-unc., loop": mc_dropout(copy.deepcopy(network), PASSES, on_batch=False).eval(),
        "torch-unc., stacked": mc_dropout(copy.deepcopy(network), PASSES, on_batch=True).eval(),
    }


def on_new_images(predict, count, batch=None):
    """New images at every call, or baal's cache would keep its answers from one timing to the next."""
    return lambda: [list(predict(x)) for x in torch.rand(count, 3, 224, 224, device=DEVICE).split(batch or count)]


@torch.inference_mode()
def speed(name, count, channels_last):
    import torchvision

    model = torchvision.models.get_model(name).eval().to(DEVICE)
    few = count if ON_GPU else 2
    for where in PLACES:
        network = with_dropout_layers(model, where)
        rivals = peers(network.to(memory_format=torch.channels_last) if channels_last else network)
        trial = best_seconds(*(on_new_images(each, few) for each in rivals.values()), repeats=2, warm_up=False)
        best, second = sorted(zip(trial, rivals, strict=True))[:2]
        finalists = [best[1], second[1]] if second[0] < 1.5 * best[0] else [best[1]]  # a short trial can mislead
        entries = [(peer, batch) for peer in finalists for batch in (count, SMALL_BATCH)]
        sample = on_new_images(Sampler(add_dropout(model, RATE, where), PASSES), count)
        sample()
        calls = [on_new_images(rivals[peer], count, batch) for peer, batch in entries]
        ours, *theirs = best_seconds(sample, *calls, repeats=2, warm_up=False)
        seconds, (fastest, _) = min(zip(theirs, entries, strict=True))
        show(f"{name}, {where}, {count} images of 224 x 224", ours, fastest, seconds)


@torch.inference_mode()
def error(photos, count, repeats=6):
    """The variance of mean probabilities over repeats with other seeds, against that of independent passes."""
    import timm
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in files[:: len(files) // count or 1]])
    for where in PLACES:
        sampler = Sampler(add_dropout(model, RATE, where), PASSES)
        seeds = torch.arange(repeats * len(images)).view(repeats, -1)
        probs = torch.stack([torch.cat(list(sampler(images, some))).softmax(-1) for some in seeds])
        # One pass of each repeat makes an independent sample, and the mean of n of those has 1 / n of its variance.
        passes = probs.var(0).mean(0).sum() / probs.mean(1).var(0).sum()
        print(f"resnet18.a1_in1k, {where}: {PASSES} balanced passes have the error of {passes:.0f} independent ones")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["resnet18", "mobilenet_v2", "error"])
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--images", type=int, default=64 if ON_GPU else 8)
    parser.add_argument("--channels-last", action="store_true", help="also convert the peers' network by hand")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="baal")  # it advises against stacking, which is tried all the same
    if arguments.case != "error":
        speed(arguments.case, arguments.images, arguments.channels_last)
    elif arguments.photos:
        error(arguments.photos, arguments.images)
    else:
        parser.error("error needs a folder of photographs")
