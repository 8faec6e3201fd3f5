"""The [guard] table: what is deployed, and what it must promise."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from surefoot.core.options import Options


def _fraction(value: Any) -> float:
    text = str(value).strip()
    with suppress(ValueError):
        if 0 < (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise ValueError(f"'{value}' is no share between 0 and 1. Write it as 0.05, or as 5%.")


Share = Annotated[float, BeforeValidator(_fraction)]


class GuardOptions(Options):
    method: str = ""  # by default the recommended one
    max_error: Share | None = None
    max_miss: dict[str, Share] = Field(default_factory=dict)  # by class; "" is all foreground, or all objects
    reserve: Share | None = None  # of the held-out groups; by default half where a promise is asked, else none
    confidence: float | None = Field(None, ge=0, le=1)  # the least that is accepted; by default 0.8 without max_error
    unfamiliar: float = Field(0.02, ge=0, lt=1)  # the share of familiar inputs that the gate may refer
    sets: Literal["lac", "aps", "none"] = "lac"
    coverage: Share = 0.95
    per_class: bool = False  # that coverage for each class, rather than over all

    @field_validator("max_miss", mode="before")
    @classmethod
    def _by_class(cls, value: Any) -> Any:
        """From a table, a number, "defect=0.05", or a list of such."""
        if isinstance(value, Mapping):
            return {str(name): level for name, level in value.items()}
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = (str(entry).rpartition("=") for entry in entries)
        return {name.strip(): level.strip() for name, _, level in pairs}

    @property
    def reserved_share(self) -> float:
        return self.reserve or (0.5 if self.max_error or self.max_miss else 0)

    @property
    def least_confidence(self) -> float:
        return (0 if self.max_error else 0.8) if self.confidence is None else self.confidence
