"""The base of every table of settings that a user can write."""

import reprlib
from typing import Any, Self

import pydantic

from surefoot.core.errors import InputError, unknown_name


class Options(pydantic.BaseModel):
    """Frozen and validated; an unknown key gets a message naming the nearest right one."""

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
        """Validate, with the first fault as an InputError."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            # Pydantic puts the members of a union in the path; those are not the user's keys.
            path = [key for key in fault["loc"] if isinstance(key, str) and key.isidentifier() and key not in _TYPES]
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["type"] not in ("value_error", "missing"):
                cause += f", not {reprlib.repr(fault['input'])}."
            raise InputError(": ".join(filter(None, [source, ".".join(path), cause]))) from None


_TYPES = {"int", "float", "str", "bool"}
