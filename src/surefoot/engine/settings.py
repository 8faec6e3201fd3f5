"""All the settings of a run, whether they come from a study file or from the arguments of a verb."""

import json
from typing import Any

from surefoot.engine.options import CommonSettings
from surefoot.metrics.abstention import Terms
from surefoot.predictors.registry import MethodTables


class Settings(MethodTables, CommonSettings):
    """The common settings, with the tables for training and for single methods."""

    @property
    def terms(self) -> Terms:
        """The settings that the abstention metrics need."""
        return Terms(self.threshold, self.ood_share, self.max_rer)

    @property
    def may_race(self) -> bool:
        """Whether the methods are the default ones, which may be cut short. An option for dropout names that."""
        return not (self.full or self.methods or self.dropout.model_fields_set or self.repeats > 1)

    def as_json(self) -> str:
        """Give the settings as a run stores them. An object such as a Dataset appears as its name."""
        return json.dumps(self.model_dump(), indent=1, ensure_ascii=False, default=_describe)


def _describe(value: Any) -> str:
    return str(value) if hasattr(value, "__fspath__") else f"<{getattr(value, '__name__', type(value).__name__)}>"
