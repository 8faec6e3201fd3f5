"""The flags that several verbs share, and the groups in which --help lists them."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

T = TypeVar("T")

_MODEL, _DATA, _COMPARE, _GUARD, _RUN = map(
    Group.create_ordered, ("The model", "More data", "What to compare", "The guard", "The run")
)
Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]
OfModel = Annotated[T, Parameter(group=_MODEL)]
OfData = Annotated[T, Parameter(group=_DATA)]
Compared = Annotated[T, Parameter(group=_COMPARE)]
OfGuard = Annotated[T, Parameter(group=_GUARD)]
OfRun = Annotated[T, Parameter(group=_RUN)]

Out = Annotated[OfRun[Path | None], Parameter(help="The run's folder; by default one under runs/. Reuse it to resume.")]
Seed = Annotated[OfRun[int | None], Parameter(help="The seed of every random choice.")]
Bins = Annotated[Compared[int], Parameter(help="The bins of the calibration errors.")]
Methods = Annotated[Compared[str | None], Parameter(help="Such as vanilla,vanilla+temperature,ensemble+auto.")]
FailIf = Annotated[OfRun[Several], Parameter(help="Exit with status 1 on a condition, such as 'ece>0.05'.")]
Threshold = Annotated[
    Compared[float | None],
    Parameter(help="Where the report calls an answer certain; by default 0.9. The guard has its own."),
]
OodShare = Annotated[
    Compared[float | None], Parameter(help="Of unknown images in the mix with the test set; by default 0.15.")
]
MaxError = Annotated[
    OfGuard[str | None], Parameter(help="Promise that at most this share of accepted answers is wrong: 0.05 or 5%.")
]
MaxMiss = Annotated[
    OfGuard[Several],
    Parameter(help="Promise that at most this share is missed: CLASS=0.05, or for masks and boxes, 0.05."),
]
GuardMethod = Annotated[OfGuard[str | None], Parameter(help="The method to deploy; by default the recommended one.")]
Cluster = Annotated[OfRun[str | None], Parameter(help="Share the work out: local, or a Dask scheduler's address.")]
Overwrite = Annotated[bool, Parameter(help="Replace a file that was edited, or that was made from other inputs.")]
OwnModel = Annotated[str | None, Parameter(help="file.py:factory, if the architecture is your own.")]
Set = Annotated[OfRun[Several], Parameter(name="--set", help="key=value for any key of a study file.")]


def numbers(texts: list[str] | None) -> Any:
    """From "0.5 0.5", "0.5,0.5" or "224x160"; the settings check that they are numbers."""
    parts = [part for text in texts or () for part in re.split(r"[,x×\s]+", text) if part]
    return (parts if len(parts) > 1 else _number(parts[0])) if parts else None


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
