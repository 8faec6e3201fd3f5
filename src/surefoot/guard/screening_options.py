"""The [screening] table: the class that is looked for, how common it is in use, and what each outcome costs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator

from surefoot.core.flags import EVERY_VERB, Flag
from surefoot.core.options import Options
from surefoot.core.screening import Costs
from surefoot.guard.options import Share

_EXAMPLE = "miss=20,alarm=1,refer=0.5"
_WIDEST_RATIO = 1e9  # between two costs

Cost = Annotated[float, Field(gt=0)]


class CostOptions(Options):
    """What a miss, a false alarm and a referral cost, in any one unit."""

    miss: Cost
    alarm: Cost
    refer: Cost | None = None  # By default, as much as a false alarm, so that no image is referred as unsure.


class ScreeningOptions(Options):
    """The terms of a classifier that looks for one class."""

    positive: Annotated[
        str,
        Flag(
            "The class that you look for. Of two classes, one is chosen by their names and sizes.",
            "Screening",
            EVERY_VERB,
            accepts=str | int,
        ),
    ] = ""
    prevalence: Annotated[
        Share | None,
        Flag(
            "That class's share of the images in use, such as 0.01 or 1%. The guard is calibrated and measured for it.",
            "Screening",
            EVERY_VERB,
            accepts=float | str,
        ),
    ] = None
    costs: Annotated[
        CostOptions | None,
        Flag(
            f"What a miss, a false alarm and a referral cost, such as {_EXAMPLE}. The guard takes the cheapest.",
            "Screening",
            EVERY_VERB,
            accepts=str | Mapping[str, float],
            words="several",
            in_python='It may also be a dict, such as `{"miss": 20, "alarm": 1}`.',
        ),
    ] = None

    @field_validator("positive", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if hasattr(value, "__index__") else value

    @field_validator("costs", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        """Accept a table, "miss=20,alarm=1", or a list of such texts."""
        if value is None or isinstance(value, CostOptions):
            return value
        if not isinstance(value, Mapping):
            text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            pairs = [each.partition("=") for each in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text)) if each]
            value = {name.lower(): cost for name, _, cost in pairs}
            if len(value) < len(pairs) or not all(value.values()):
                raise ValueError(f"'{text}' should name each cost once, as in {_EXAMPLE}.")
        if value.keys() <= CostOptions.model_fields.keys() and not {"miss", "alarm"} <= value.keys():
            raise ValueError(f"give the costs of both a miss and a false alarm, as in {_EXAMPLE}.")
        return dict(value)

    @field_validator("costs")
    @classmethod
    def _comparable(cls, costs: CostOptions | None) -> CostOptions | None:
        values = costs.model_dump(exclude_none=True).values() if costs else [1]
        if max(values) > _WIDEST_RATIO * min(values):
            raise ValueError("one cost is over a billion times another. To bound the misses, use --max-miss.")
        return costs

    @property
    def stated_costs(self) -> Costs | None:
        """The costs, with that of a referral filled in."""
        costs = self.costs
        return None if costs is None else Costs(costs.miss, costs.alarm, costs.refer or costs.alarm)
