"""Checking images that a guard is handed as a tensor or an array, whose layout and range are easily mistaken."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.guard.manifest import Inputs

Axes = Literal["xyz", "zyx"]

_ROUNDING = 0.01  # resizing may overshoot [0, 1] by a little


def checked_pixels(given: Any, inputs: Inputs, normalised: bool | None, axes: Axes | None) -> Tensor:
    """(N, channels, *spatial), not normalised."""
    pixels = torch.from_numpy(np.array(given)) if isinstance(given, np.ndarray) else given
    wanted = inputs.shape
    pixels = pixels.detach()[None] if pixels.dim() == len(wanted) else pixels.detach()
    if pixels.dim() != len(wanted) + 1 or not pixels.numel() or pixels.shape[1] > max(4, wanted[0]):
        sides = f"{', '.join(axes or 'xyz')})" if len(wanted) == 4 else "height, width), colours as RGB"
        raise InputError(f"The tensor has the shape {list(given.shape)}. Give (N, channels, {sides}.")
    if len(wanted) == 4:  # a volume has its own intensities
        if axes is None:  # either order would run, and the wrong one gives a wrong mask
            raise InputError('Say how this volume lies: axes="xyz" if it is from nibabel, or "zyx" from SimpleITK.')
        return pixels.float().transpose(2, 4) if axes == "xyz" else pixels.float()
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"The tensor holds {pixels.dtype}. Give uint8, or floats in [0, 1].")
    return _in_unit_range(pixels, inputs, normalised)


def is_finite(pixels: Tensor) -> bool:
    return not pixels.is_floating_point() or bool(torch.stack(pixels.aminmax()).isfinite().all())


def _in_unit_range(pixels: Tensor, inputs: Inputs, normalised: bool | None) -> Tensor:
    low, high = map(float, pixels.aminmax())
    if not high - low < torch.inf:  # the images that hold NaN or infinity will be referred, and say nothing of the rest
        if not len(others := pixels[pixels.isfinite().flatten(1).all(1)]):
            return pixels
        low, high = map(float, others.aminmax())
    within = low >= -_ROUNDING and high <= 1 + _ROUNDING
    if normalised is None and inputs.normalised and within:
        raise InputError(
            "The tensor lies in [0, 1], but the run's Dataset yielded normalised ones. "
            "Say which this is: normalised=False for plain pixels, or normalised=True."
        )
    if inputs.normalised if normalised is None else normalised:
        return inputs.preprocess.unnormalised(pixels)
    if not within:
        raise InputError(
            f"The tensor runs from {low:.3g} to {high:.3g}. Give uint8 or floats in [0, 1], which the guard "
            "normalises itself; if yours is normalised already, say normalised=True."
        )
    return pixels
