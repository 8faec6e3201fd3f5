from surefoot.shifts.registry import FAMILIES as FAMILIES  # noqa: F401, PLC0414, I001  MOVED
from surefoot.shifts.registry import SHIFTS as SHIFTS  # noqa: F401, PLC0414, I001  MOVED
from surefoot.shifts.registry import apply_shift as apply_shift  # noqa: F401, PLC0414, I001  MOVED
from surefoot.shifts.registry import check_strength as check_strength  # noqa: F401, PLC0414, I001  MOVED
from surefoot.shifts.registry import find_shift as find_shift  # noqa: F401, PLC0414, I001  MOVED
from surefoot.shifts.registry import shift_digest as shift_digest  # noqa: F401, PLC0414, I001  MOVED
