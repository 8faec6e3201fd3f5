"""Files of boxes: one module a format."""
