"""Thresholds with a guarantee: prediction sets, and bounds on errors and misses."""
