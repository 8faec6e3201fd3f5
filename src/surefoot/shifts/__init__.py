"""Images -> shifted images, from a seed."""
