"""Measuring the fitted methods on every set and shift, and choosing among them."""
