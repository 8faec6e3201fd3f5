"""Scores that tell familiar inputs from unknown ones, and right answers from wrong."""
