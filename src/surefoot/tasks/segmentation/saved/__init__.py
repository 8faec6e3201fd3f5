"""Outputs that a segmenter left behind, for `score`."""
