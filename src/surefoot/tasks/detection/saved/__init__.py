"""A detector's saved boxes."""
