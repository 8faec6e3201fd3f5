"""Stages that change the probabilities, and their table in `catalogue`."""
