from surefoot.data.classes import listed_names as listed_names  # noqa: F401, PLC0414, I001  MOVED
from surefoot.data.classes import read_class_names as read_class_names  # noqa: F401, PLC0414, I001  MOVED
