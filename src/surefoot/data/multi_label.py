from surefoot.data.classes import multi_label_error as multi_label_error  # noqa: F401, PLC0414, I001  MOVED
