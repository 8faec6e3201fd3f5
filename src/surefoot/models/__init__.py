"""Loading a user's model: its networks, weights, preprocessing and class names. Start at `loaded` and `registry`."""
