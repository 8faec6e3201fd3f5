"""From files to images, targets and class names."""
