from surefoot.core.arrays import as_logits as as_logits  # noqa: F401, PLC0414, I001  MOVED
from surefoot.core.arrays import check_not_probabilities as check_not_probabilities  # noqa: F401, PLC0414, I001  MOVED
from surefoot.core.arrays import with_class_axis as with_class_axis  # noqa: F401, PLC0414, I001  MOVED
