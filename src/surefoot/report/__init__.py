"""Turns a run's findings into its verdict, its HTML page and its CSV files."""
