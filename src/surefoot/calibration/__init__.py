"""Calibrators: from logits to probabilities that match how often the answers are right."""
