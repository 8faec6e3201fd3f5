"""The table of shifts, the way to add a user's own, and the one function that applies them."""

import inspect
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch
from surefoot.core.registry import Registry
from surefoot.core.seeds import reseed
from surefoot.core.shift import Shift, Warp
from surefoot.core.task import Task
from surefoot.core.user_code import UserFunction, plugin_digest
from surefoot.shifts.corruptions import (
    LENGTH_UNIT,
    brightness,
    contrast,
    defocus,
    elastic,
    fog,
    gaussian_blur,
    gaussian_noise,
    impulse_noise,
    intensity_range,
    jitter,
    jpeg,
    motion_blur,
    pixelate,
    rotation,
    shot_noise,
)

_BUILT_IN = (
    Shift("noise", "noise", "standard deviation", (0.05, 0.1, 0.2), gaussian_noise),
    Shift("shot-noise", "noise", "standard deviation at white", (0.08, 0.16, 0.32), shot_noise, 10),
    Shift("impulse-noise", "noise", "share of values hit", (0.01, 0.04, 0.12), impulse_noise, 1),
    Shift("blur", "blur", f"sigma, in {LENGTH_UNIT}", (0.2, 0.4, 0.8), gaussian_blur, 8),
    Shift("defocus", "blur", f"radius, in {LENGTH_UNIT}", (0.6, 1.0, 1.6), defocus, 16),
    Shift("motion-blur", "blur", f"length, in {LENGTH_UNIT}", (1.5, 3.0, 5.0), motion_blur, 32),
    Shift("jitter", "photometric", "spread of the factors", (0.3, 0.6, 1.0), jitter, 1),
    Shift("brightness", "photometric", "value added", (0.15, 0.3, 0.5), brightness, 1),
    Shift("contrast", "photometric", "share removed", (0.5, 0.75, 0.9), contrast, 1),
    Shift("fog", "photometric", "parts of fog to one of image", (0.5, 1.5, 3.0), fog),
    Shift("rotation", "geometric", "degrees", (15.0, 30.0, 60.0), rotation, 360),
    Shift("elastic", "geometric", f"distance, in {LENGTH_UNIT}", (0.25, 0.5, 0.8), elastic, 8),
    Shift("pixelate", "digital", f"growth of a pixel, in {LENGTH_UNIT}", (0.25, 0.5, 1.0), pixelate, 32),
    Shift("jpeg", "digital", "100 − quality", (60.0, 80.0, 90.0), jpeg, 99),
)
SHIFTS: Registry[Shift] = Registry("shift", {shift.name: shift for shift in _BUILT_IN})
# The families that shift-aware calibration is fitted on, numbered from 1. The number 0 stands for a clean image.
FAMILIES = {name: number for number, name in enumerate(dict.fromkeys(each.family for each in _BUILT_IN), 1)}

_CUSTOM = "custom"  # the family of every shift of the user's, which is not among FAMILIES
_DEFAULT_STRENGTHS = (0.25, 0.5, 1.0)
_GLOBAL_GENERATORS = threading.Lock()  # held while a user's function draws from the global random generators

Function = TypeVar("Function", bound=Callable[..., Tensor])


def register_shift(
    name: str, *, strengths: Sequence[float] = _DEFAULT_STRENGTHS, unit: str = "strength", strongest: float = math.inf
) -> Callable[[Function], Function]:
    """Make a function usable by name in `--shifts` and `shifts=`, like a built-in shift.

    The function takes (N, channels, height, width) floats in [0, 1] and a strength, and returns floats of the same
    shape, which are then clipped to [0, 1]. It is called on one image at a time, with the global random generators
    seeded for that image. If it has a `seeds` parameter, it gets whole batches and (N,) integer seeds instead.
    It should leave objects where they are, since masks and boxes are not moved with it.

    Results are cached by the function's code. `+shift-aware` is never fitted on a registered shift.

    Args:
        name: The shift's name, in small letters, digits, - and _.
        strengths: The strengths at which it runs, unless a run states others.
        unit: What a strength means. It labels the charts' axis.
        strongest: The largest strength that makes sense. A run that asks for more is refused.

    Returns:
        A decorator, which returns the function unchanged.

    Example:
        >>> import surefoot
        >>> @surefoot.register_shift("dusk", strengths=(0.3, 0.6), unit="share of the light lost", strongest=1)
        ... def dusk(images, strength):
        ...     return images * (1 - strength)
        >>> from surefoot.shifts.registry import find_shift
        >>> find_shift("dusk").strengths
        (0.3, 0.6)
    """
    if not isinstance(name, str):
        raise InputError('Give the shift a name, as in @surefoot.register_shift("glare").')
    with as_input_error(f"The strengths of the shift {name} should be a list of numbers"):
        defaults = tuple(sorted({float(strength) for strength in strengths} - {0}))
    if not defaults:
        raise InputError(f"The shift {name} needs a strength above 0. Strength 0 is always the clean image.")

    def register(function: Function) -> Function:
        shift = Shift(name, _CUSTOM, unit, defaults, CustomShift.of(function, name), strongest)
        for strength in defaults:
            check_strength(shift, strength)
        SHIFTS.register(_usual_spelling(name) if _usual_spelling(name) in SHIFTS.built_in else name, shift)
        return function

    return register


def find_shift(name: str) -> Shift:
    """Look up a built-in or registered shift by its name, or load a user's function that is named as file.py:name."""
    if name.endswith(".py") or ".py:" in name:
        return custom_shift(UserFunction.named(name))
    spellings = {_usual_spelling(known): known for known in SHIFTS}
    return SHIFTS[name if name in SHIFTS else spellings.get(_usual_spelling(name), name)]


def custom_shift(function: Callable[..., Tensor]) -> Shift:
    """Make a shift of a user's function. If the function is registered, its name and strengths are kept."""
    for shift in SHIFTS.values():
        if isinstance(shift.apply, CustomShift) and shift.apply.function is function:
            return shift
    custom = CustomShift.of(function)
    return Shift(custom.name, _CUSTOM, "strength", _DEFAULT_STRENGTHS, custom)


def _usual_spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def check_strength(shift: Shift, strength: float) -> None:
    if not (0 <= strength <= shift.strongest and math.isfinite(strength)):
        allowed = f"from 0 to {shift.strongest:g}" if math.isfinite(shift.strongest) else "a finite number from 0 up"
        raise InputError(f"The strength of {shift.name} ({shift.unit}) is {allowed}, not {strength:g}.")


def apply_shift(shift: Shift, images: Tensor, strength: float, seeds: Tensor) -> tuple[Tensor, Warp | None]:
    """Shift (N, channels, *spatial) floats in [0, 1]. Each result depends on its own image and seed alone."""
    check_strength(shift, strength)
    if strength == 0 or len(images) == 0:
        return images, None
    if images.ndim == 5 and shift.family != _CUSTOM:
        # A volume's slices are treated as further channels, so that all of them move alike. Photometric shifts mix
        # the channels, so for those the slices are treated as further rows.
        axis = 2 if shift.family == "photometric" else 1
        shifted, warp = apply_shift(shift, images.flatten(axis, axis + 1), strength, seeds)
        return shifted.reshape(images.shape), warp
    shifted, warp = shift.apply(images, strength, reseed(seeds.to(images.device), shift.name))
    return (shifted.clamp(0, 1) if shifted is images else shifted.clamp_(0, 1)), warp


def shift_digest(shift: Shift) -> str:
    """Return the shift's key in the cache. For a user's function, it changes whenever the code does."""
    return digest(shift.name, plugin_digest(shift.apply.function) if isinstance(shift.apply, CustomShift) else None)


def shifted(task: Task, batch: Batch, shift: Shift, strength: float) -> Batch:
    """Shift a batch, and move its targets with it. Images with other intensities are mapped to [0, 1] and back."""
    assert batch.images is not None
    low, high = intensity_range(batch.images)
    images, warp = apply_shift(shift, (batch.images - low).div_(high - low), strength, batch.seeds)
    targets = task.warp(batch.targets, warp) if warp else batch.targets
    return replace(batch, images=torch.addcmul(low, images, high - low), targets=targets)


@dataclass(frozen=True)
class CustomShift:
    """A user's function, called in the way that `Shift.apply` is. It pickles with the function, for a cluster."""

    name: str
    function: Callable[..., Tensor]
    takes_seeds: bool  # the function has a `seeds` parameter, and so is given whole batches

    @classmethod
    def of(cls, function: Callable[..., Tensor], name: str = "") -> Self:
        """Wrap a function, after checking its parameters. Without a `name`, it goes by the function's own."""
        loaded = function.load() if isinstance(function, UserFunction) else function
        name = name or getattr(getattr(loaded, "func", loaded), "__name__", type(loaded).__name__).strip("<>")
        with as_input_error(f"The shift {name} should be a function of (images, strength)"):
            signature = inspect.signature(getattr(loaded, "forward", loaded))
            keywords = {"seeds": None} if "seeds" in signature.parameters else {}
            signature.bind(None, None, **keywords)
        return cls(name, function, takes_seeds=bool(keywords))

    def __call__(self, images: Tensor, strength: float, seeds: Tensor) -> tuple[Tensor, None]:
        function = self.function.load() if isinstance(self.function, UserFunction) else self.function
        images = images.clone(memory_format=torch.contiguous_format)  # the function may work in place
        with as_input_error(f"The shift {self.name} failed at strength {strength:g}"):
            if self.takes_seeds:
                images = self._checked(function(images, strength, seeds=seeds), images)
            else:
                with _borrowed_generators(images.device) as seed_all:
                    for image, seed in zip(images.split(1), seeds.tolist(), strict=True):
                        seed_all(seed)
                        image.copy_(self._checked(function(image, strength), image))
        if images.isnan().any():
            raise InputError(f"The shift {self.name} returned NaN. It should return floats in [0, 1].")
        return images, None

    def _checked(self, result: object, images: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != images.shape or not result.is_floating_point():
            found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"The shift {self.name} returned {found}, not floats in [0, 1] of {list(images.shape)}.")
        return result.to(images, copy=True)


@contextmanager
def _borrowed_generators(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds Python's, NumPy's and torch's global generators, and restore them afterwards."""
    on_cpu = device.type == "cpu"

    def seed_all(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)

    with _GLOBAL_GENERATORS, torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield seed_all
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
