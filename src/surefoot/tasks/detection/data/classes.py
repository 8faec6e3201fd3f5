from surefoot.tasks.detection.data.annotations import BACKGROUND as BACKGROUND  # noqa: F401, PLC0414, I001  MOVED
from surefoot.tasks.detection.data.annotations import classes_of as classes_of  # noqa: F401, PLC0414, I001  MOVED
from surefoot.tasks.detection.data.annotations import shared_classes as shared_classes  # noqa: F401, PLC0414, I001  MOVED
