from surefoot.data.saved.outputs import read_frame as read_frame  # noqa: F401, PLC0414, I001  MOVED
