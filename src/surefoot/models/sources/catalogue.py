from surefoot.models.registry import find_source as find_source  # noqa: F401, PLC0414, I001  MOVED
