"""A segmenter's tables, pictures and saved maps."""
