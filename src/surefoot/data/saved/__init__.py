"""Saved outputs and their labels, from such columns."""
