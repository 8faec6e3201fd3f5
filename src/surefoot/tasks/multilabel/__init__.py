"""Multi-label classification: an image has any number of labels, and each has a sigmoid of its own."""
