"""The base of every table of settings that a user can write."""

import reprlib
from typing import Any, Self

import pydantic

from surefoot.core.errors import InputError, unknown_name

_UNION_MEMBERS = {"int", "float", "str", "bool"}  # pydantic puts these among the user's keys in an error's path


class Options(pydantic.BaseModel):
    """Frozen, validated settings. An unknown key is refused with a message that suggests the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise unknown_name("key", key, cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: dict[str, Any], source: str = "") -> Self:
        """Validate the values, and raise the first fault as an InputError that starts with `source`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            path = [key for key in map(str, fault["loc"]) if key.isidentifier() and key not in _UNION_MEMBERS]
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["type"] not in ("value_error", "missing"):
                cause += f", not {reprlib.repr(fault['input'])}."
            raise InputError(": ".join(filter(None, [source, ".".join(path), cause]))) from None
