"""Thresholds with a guarantee: prediction sets, and bounds on the share of errors and of misses.

The guarantees hold for any model, on new data that is drawn as the data given to `fit` was.
"""

from surefoot.conformal.estimators import ErrorControl, MissControl, PredictionSets

__all__ = ["ErrorControl", "MissControl", "PredictionSets"]
