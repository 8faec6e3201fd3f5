"""A guard's last stage, and the statistics that set its thresholds."""
