"""Stages that are fitted on held-out outputs."""
