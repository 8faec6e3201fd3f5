from surefoot.shifts.registry import custom_shift as custom_shift  # noqa: F401, PLC0414, I001  MOVED
