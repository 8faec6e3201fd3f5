"""Opening a user's segmenter, and wrapping it as a module from images or volumes to logits."""
