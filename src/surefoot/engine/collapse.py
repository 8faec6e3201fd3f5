from surefoot.methods import method_warnings as collapse_warnings  # noqa: F401, PLC0414, I001  MOVED
