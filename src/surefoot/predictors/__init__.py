"""Dropout insertion and sampling, ensembles, and the training loop."""
