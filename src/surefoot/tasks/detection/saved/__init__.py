"""Boxes that a detector left behind, for `score`."""
