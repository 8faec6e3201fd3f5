"""From the recommended method to a guard: its thresholds, promises and metrics."""
