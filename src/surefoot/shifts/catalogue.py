"""The table of shifts, and the one way to apply them."""

import math

from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.seeds import reseed
from surefoot.core.shift import Shift, Warp
from surefoot.core.user_code import UserFunction, code_digest
from surefoot.shifts import blur, digital, geometric, noise, photometric
from surefoot.shifts.custom import Custom, custom_shift
from surefoot.shifts.scales import LENGTH_UNIT

SHIFTS = {
    shift.name: shift
    for shift in (
        Shift("noise", "noise", "standard deviation", (0.05, 0.1, 0.2), noise.gaussian_noise),
        Shift("shot-noise", "noise", "standard deviation at white", (0.08, 0.16, 0.32), noise.shot_noise, 10),
        Shift("impulse-noise", "noise", "share of values hit", (0.01, 0.04, 0.12), noise.impulse_noise, 1),
        Shift("blur", "blur", f"sigma, in {LENGTH_UNIT}", (0.2, 0.4, 0.8), blur.gaussian_blur, 8),
        Shift("defocus", "blur", f"radius, in {LENGTH_UNIT}", (0.6, 1.0, 1.6), blur.defocus, 16),
        Shift("motion-blur", "blur", f"length, in {LENGTH_UNIT}", (1.5, 3.0, 5.0), blur.motion_blur, 32),
        Shift("jitter", "photometric", "spread of the factors", (0.3, 0.6, 1.0), photometric.jitter, 1),
        Shift("brightness", "photometric", "value added", (0.15, 0.3, 0.5), photometric.brightness, 1),
        Shift("contrast", "photometric", "share removed", (0.5, 0.75, 0.9), photometric.contrast, 1),
        Shift("fog", "photometric", "parts of fog to one of image", (0.5, 1.5, 3.0), photometric.fog),
        Shift("rotation", "geometric", "degrees", (15.0, 30.0, 60.0), geometric.rotation, 360),
        Shift("elastic", "geometric", f"distance, in {LENGTH_UNIT}", (0.25, 0.5, 0.8), geometric.elastic, 8),
        Shift("pixelate", "digital", f"growth of a pixel, in {LENGTH_UNIT}", (0.25, 0.5, 1.0), digital.pixelate, 32),
        Shift("jpeg", "digital", "100 − quality", (60.0, 80.0, 90.0), digital.jpeg, 99),
    )
}
# Numbered as in `LabelledPredictions.families`, where 0 is a clean image.
FAMILIES = {name: number for number, name in enumerate(dict.fromkeys(each.family for each in SHIFTS.values()), 1)}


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
    """Shift (N, channels, *spatial) floats in [0, 1]. Each result depends on its own image and seed alone."""
    check_strength(shift, strength)
    if strength == 0 or len(images) == 0:
        return images, None
    if images.ndim == 5 and shift.family != "custom":
        # A volume's slices pass for channels, so all move alike; changes of light mix channels, so there, for rows.
        axis = 2 if shift.family == "photometric" else 1
        shifted, warp = apply_shift(shift, images.flatten(axis, axis + 1), strength, seeds)
        return shifted.reshape(images.shape), warp
    shifted, warp = shift.apply(images, strength, reseed(seeds.to(images.device), shift.name))
    return (shifted.clamp(0, 1) if shifted is images else shifted.clamp_(0, 1)), warp


def shift_digest(shift: Shift) -> str:
    """Names a shift in the cache, and changes when a user's function does."""
    return digest(shift.name, code_digest(shift.apply.function) if isinstance(shift.apply, Custom) else None)
