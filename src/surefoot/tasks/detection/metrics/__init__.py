"""Boxes matched to objects, and the tallies that only boxes have."""
