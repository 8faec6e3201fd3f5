"""Fitting each method's calibrator and score on held-out images."""
