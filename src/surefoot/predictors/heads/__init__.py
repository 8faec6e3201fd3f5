"""Heads: one more output on any classifier or segmenter, with a loss that gives it a meaning."""
