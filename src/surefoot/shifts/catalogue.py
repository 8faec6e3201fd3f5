"""The table of shifts, and the one way to apply them."""

import math

from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.seeds import reseed
from surefoot.core.shift import Shift, Warp
from surefoot.shifts import geometric, noise
from surefoot.shifts.custom import Custom, custom_shift
from surefoot.shifts.user_code import UserFunction, code_digest

__all__ = ["SHIFTS", "apply_shift", "check_strength", "custom_shift", "find_shift", "shift_digest"]

SHIFTS = {
    shift.name: shift
    for shift in (
        Shift("rotation", "geometric", "degrees", (15, 30, 60), geometric.rotation, 360),
        Shift("noise", "noise", "standard deviation", (0.05, 0.1, 0.2), noise.gaussian_noise),
    )
}


def find_shift(name: str) -> Shift:
    """A shift of the table, or the user's own as file.py:function."""
    if name.endswith(".py") or ".py:" in name:
        return custom_shift(UserFunction.named(name))
    if (key := name.strip().lower().replace("_", "-")) not in SHIFTS:
        raise unknown_name("shift", name, SHIFTS)
    return SHIFTS[key]


def check_strength(shift: Shift, strength: float) -> None:
    if not (0 <= strength <= shift.strongest and math.isfinite(strength)):
        allowed = f"from 0 to {shift.strongest:g}" if math.isfinite(shift.strongest) else "a finite number from 0 up"
        raise InputError(f"The strength of {shift.name} ({shift.unit}) is {allowed}, not {strength:g}.")


def apply_shift(shift: Shift, images: Tensor, strength: float, seeds: Tensor) -> tuple[Tensor, Warp | None]:
    """Shift (N, channels, height, width) floats in [0, 1]. Each result depends on its own image and seed alone."""
    check_strength(shift, strength)
    if strength == 0 or len(images) == 0:
        return images, None
    shifted, warp = shift.apply(images, strength, reseed(seeds.to(images.device), shift.name))
    return (shifted.clamp(0, 1) if shifted is images else shifted.clamp_(0, 1)), warp


def shift_digest(shift: Shift) -> str:
    """Names a shift in the cache, and changes when its code does."""
    return digest(shift.name, code_digest(shift.apply.function) if isinstance(shift.apply, Custom) else None)
