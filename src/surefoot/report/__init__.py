"""Findings -> words, tables, figures and HTML."""
