"""Calibrators turn a model's logits into probabilities that match how often its answers are right.

Each has `fit(logits, labels)` and `predict_proba(logits)`, which `Calibrator` documents. `PerLabel` is for
multi-label models.
"""

from surefoot.calibration.affine import Matrix, Platt, Vector
from surefoot.calibration.auto import Auto
from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.isotonic import Isotonic
from surefoot.calibration.per_label import PerLabel
from surefoot.calibration.shift_aware import ShiftAware
from surefoot.calibration.temperature import Temperature

__all__ = ["Auto", "Calibrator", "Isotonic", "Matrix", "PerLabel", "Platt", "ShiftAware", "Temperature", "Vector"]
