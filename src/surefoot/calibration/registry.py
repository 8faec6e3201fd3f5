"""The calibrators by name. Each is at once a suffix of every method, and can be stored in a guard."""

from collections.abc import Callable

from surefoot.calibration.affine import Matrix, Platt, Vector
from surefoot.calibration.auto import Auto
from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.isotonic import Isotonic
from surefoot.calibration.shift_aware import ShiftAware
from surefoot.calibration.temperature import Temperature
from surefoot.core.registry import Registry

_BUILT_IN: tuple[type[Calibrator], ...] = (Temperature, Vector, Matrix, Isotonic, Platt, Auto, ShiftAware)
CALIBRATORS = Registry[Callable[..., Calibrator]]("calibrator", {kind.name: kind for kind in _BUILT_IN})
