"""A user's segmenter to a module from images or volumes to logits."""
