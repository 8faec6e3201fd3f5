"""Which settings of an architecture a guard may store and use again. None may name a path, a download or code."""

import re
from typing import Any

# Libraries take any number other than 0 for True, so these are never kept.
_SWITCHES = re.compile(r"(pretrained|weights|checkpoint|remote_code)(_backbone)?$")


def is_numeric_setting(key: str, value: Any) -> bool:
    """Whether it is a number or a list of them, such as SwinV2's `pretrained_window_sizes`, whatever its name says."""
    if isinstance(value, list | tuple):
        return bool(value) and all(is_numeric_setting(key, each) for each in value)
    return type(value) in (int, float) and not _SWITCHES.search(key)
