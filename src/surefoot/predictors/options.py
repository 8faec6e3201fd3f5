"""The [dropout] table, which several methods share. `surefoot --help` reads it, so it must not import torch."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from surefoot.core.flags import Flag
from surefoot.core.options import Options


def split_at_commas(value: Any) -> Any:
    """Let "a,b" stand for a list of names."""
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class DropoutOptions(Options):
    """The dropout to insert, and how often it is sampled. A missing rate or place is chosen by held-out NLL."""

    p: Annotated[
        float | None,
        Flag("The rate of inserted dropout; by default chosen on held-out images.", "What to compare", name="dropout"),
    ] = Field(None, gt=0, lt=1)
    where: Annotated[
        tuple[str, ...] | None,
        BeforeValidator(split_at_commas),
        Flag(
            "blocks, late-blocks, activations or module names; by default chosen too.",
            "What to compare",
            name="dropout_at",
            accepts=str | Sequence[str],
        ),
    ] = None
    passes: Annotated[int, Flag("The number of passes with dropout on.", "What to compare")] = Field(20, ge=2, le=1000)
