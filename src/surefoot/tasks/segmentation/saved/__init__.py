"""A segmenter's saved outputs."""
