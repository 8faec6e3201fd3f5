"""Shifts, which test a model on changed images, and augmentations for training. All their randomness is seeded."""
