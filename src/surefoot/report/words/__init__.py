"""Puts the assessment of a run into the sentences of its verdict."""
