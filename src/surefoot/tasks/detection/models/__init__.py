"""A user's detector to its heads, and passes of those to boxes."""
