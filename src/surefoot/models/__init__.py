"""A user's model -> modules, their preprocessing and their class names."""
