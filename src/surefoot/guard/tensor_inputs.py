from surefoot.guard.inputs import Axes as Axes  # noqa: F401, PLC0414, I001  MOVED
