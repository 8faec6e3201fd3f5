"""Our shifts against imagecorruptions, on the same images, over those of its corruptions that we have and that run.

Each side gets the images as it takes them (a float batch; uint8 arrays), and no conversion is timed. The strengths
are near its severity 3. It works on one image at a time: set OMP_NUM_THREADS=1 to hold us to one core as well.
"""

import importlib.util
import sys
import warnings
from functools import partial
from statistics import geometric_mean
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from timing import best_seconds, show

from surefoot.core.seeds import image_seeds
from surefoot.shifts.registry import SHIFTS, apply_shift

# ours -> (theirs, our strength at 224 pixels that is near it)
PAIRS = {
    "noise": ("gaussian_noise", 0.18),
    "shot-noise": ("shot_noise", 0.29),
    "impulse-noise": ("impulse_noise", 0.09),
    "blur": ("gaussian_blur", 0.43),
    "defocus": ("defocus_blur", 0.86),
    "motion-blur": ("motion_blur", 3.0),
    "fog": ("fog", 2.5),
    "brightness": ("brightness", 0.3),
    "contrast": ("contrast", 0.8),
    "elastic": ("elastic_transform", 0.6),
    "pixelate": ("pixelate", 0.21),
    "jpeg": ("jpeg_compression", 85),
}


def import_peer():
    # It imports pkg_resources, which setuptools has dropped, but needs it only for frost.
    if importlib.util.find_spec("pkg_resources") is None:
        sys.modules["pkg_resources"] = ModuleType("pkg_resources")
        sys.modules["pkg_resources"].resource_filename = None
    return importlib.import_module("imagecorruptions")


def photographs(side, count):
    """Crops of a photograph that comes with scikit-image, which the peer depends on."""
    from skimage.data import astronaut

    photo = Image.fromarray(astronaut())
    corners = np.random.default_rng(0).integers(0, 256, (count, 2)).tolist()
    return [np.asarray(photo.crop((x, y, x + 256, y + 256)).resize((side, side))) for x, y in corners]


def corrupt_all(peer, arrays, name):
    return [peer.corrupt(array, severity=3, corruption_name=name) for array in arrays]


def main():
    warnings.simplefilter("ignore")
    peer = import_peer()
    print(f"torch threads: {torch.get_num_threads()}")
    for side, count in ((224, 8), (32, 256)):
        arrays = photographs(side, count)
        images = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous() / 255
        seeds = image_seeds(0, map(str, range(count)))
        ratios = []
        for name, (their_name, strength) in PAIRS.items():
            try:
                corrupt_all(peer, arrays[:1], their_name)
            except (TypeError, AttributeError) as error:
                print(f"{name}: left out, since imagecorruptions' {their_name} fails ({str(error)[:60]})")
                continue
            ours, theirs = best_seconds(
                partial(apply_shift, SHIFTS[name], images, strength, seeds),
                partial(corrupt_all, peer, arrays, their_name),
                repeats=5,
            )
            show(f"{name}, {count} images of {side} pixels", ours, "imagecorruptions", theirs)
            ratios.append(theirs / ours)
        print(f"Geometric mean at {side} pixels: {geometric_mean(ratios):.1f}x\n")


if __name__ == "__main__":
    main()
