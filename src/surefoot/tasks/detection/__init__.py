"""Boxes: each one that a detector finds is a claim, which an object bears out or not."""
