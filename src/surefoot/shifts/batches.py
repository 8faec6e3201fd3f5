from surefoot.shifts.registry import shifted as shifted  # noqa: F401, PLC0414, I001  MOVED
