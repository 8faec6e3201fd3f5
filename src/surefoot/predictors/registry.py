"""Every base method, with the tables of options and the stored parts that the methods declare."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from surefoot.core.options import Options
from surefoot.core.registry import Registry
from surefoot.predictors.method import BaseMethod
from surefoot.predictors.training import TrainingOptions

# The files in methods/.
_FILES = (
    "vanilla",
    "dropout",
    "evidential",
    "learned_confidence",
    "tta",
    "laplace",
    "swag",
    "losses",
)

METHODS: Registry[BaseMethod] = Registry(
    "method",
    {each.name: each for file in _FILES for each in import_module(f"surefoot.predictors.methods.{file}").METHODS},
)

# The kinds of head and predictor that a guard can hold, by the names under which it stores them.
STORED: dict[str, Any] = {kind.name: kind for method in METHODS.values() for kind in method.stored}


def _tables() -> dict[str, type[Options]]:
    tables: dict[str, type[Options]] = {"training": TrainingOptions}
    for method in METHODS.values():
        for name, kind in method.tables.items():
            assert issubclass(kind, tables.get(name, Options)), f"{method.name} would take keys from [{name}]"
            tables[name] = kind
    return tables


TABLES = _tables()  # by their names in a study file

if TYPE_CHECKING:

    class MethodTables(Options):
        training: TrainingOptions = TrainingOptions()

else:
    MethodTables = create_model(
        "MethodTables",
        __doc__="The base of a run's settings. It has a field for each table of options that a method declares.",
        __base__=Options,
        __module__=__name__,
        **{name: (kind, Field(default_factory=kind)) for name, kind in TABLES.items()},
    )
