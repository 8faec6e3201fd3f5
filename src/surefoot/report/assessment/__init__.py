"""Draws conclusions from a run's figures. The verdict puts them in words, and verdict.json stores them."""
