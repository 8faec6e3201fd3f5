"""Everything that a study file, or the arguments of a verb, can say."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from surefoot.core.options import Options
from surefoot.guard.options import GuardOptions
from surefoot.metrics.abstention import Terms
from surefoot.models.options import ModelOptions
from surefoot.predictors.heads.confidence import ConfidenceOptions
from surefoot.predictors.heads.evidential import EvidentialOptions
from surefoot.predictors.training_options import TrainingOptions

MOST_STRENGTHS = 1000


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class OodSet(Options):
    """An out-of-distribution set of which there is more to say than its path."""

    path: str
    classes: tuple[str | int, ...] = ()  # only these are unknown to the model; the others are left out
    download: str = ""  # a set to fetch in its place when no folder is given
    optional: bool = False  # where it is missing, the study goes on without it


class DataOptions(Options):
    """A set is a path or, from Python, a Dataset. `validation` and `test` may instead be a share of `train`."""

    download: str = ""  # a set to fetch when no folder is given
    train: Any = None
    validation: Any = None
    test: Any = None
    ood: dict[str, Any] = Field(default_factory=dict)
    shifted: dict[str, Any] = Field(default_factory=dict)  # labelled sets of really shifted images
    unknown: tuple[str, ...] = ()  # classes that are kept out of training and become an out-of-distribution set
    limit: int | None = Field(None, ge=1)  # images of each set but `train`
    train_limit: int | None = Field(None, ge=1)
    shift_limit: int | None = Field(None, ge=1)  # test images under each shift

    @field_validator("ood")
    @classmethod
    def _tables(cls, sets: dict[str, Any]) -> dict[str, Any]:
        return {name: OodSet.parse(each) if isinstance(each, dict) else each for name, each in sets.items()}


class DropoutOptions(Options):
    """What is left out is chosen by held-out NLL."""

    p: float | None = Field(None, gt=0, lt=1)
    where: Annotated[tuple[str, ...], BeforeValidator(_listed)] | None = None
    passes: int = Field(20, ge=2, le=1000)


class Steps(Options):
    to: float = Field(gt=0)
    step: float = Field(gt=0)

    def strengths(self) -> list[float]:
        count = int(self.to / self.step + 1e-9)
        if not 1 <= count <= MOST_STRENGTHS:
            raise ValueError(f"{self.to:g} in steps of {self.step:g} should give 1 to {MOST_STRENGTHS:,} strengths.")
        return [round(self.step * number, 10) for number in range(1, count + 1)]


class Settings(Options):
    title: str = ""
    seed: int = 0
    bins: int = Field(15, ge=1, le=1000)
    threshold: float = Field(Terms.threshold, ge=0, le=1)  # the confidence from which an answer counts as certain
    ood_share: float = Field(Terms.ood_share, gt=0, lt=1)
    max_rer: float = Field(Terms.max_rer, ge=0, le=1)
    device: str = "auto"
    tf32: bool = False  # lets a CUDA GPU convolve with three digits, which is quicker
    embed_examples: bool = False  # report.html itself holds test images and their names, so take care who gets it
    cluster: str = Field("", exclude=True)  # "local", or a Dask scheduler's address. It changes no result.
    # None stands for those of the usual ones that apply.
    methods: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_listed)] | None = None
    members: int = Field(5, ge=2, le=100)  # of an ensemble that is trained here
    shifts: tuple[tuple[Any, tuple[float, ...]], ...] | None = None  # (name or function, strengths or none for its own)
    task: dict[str, Any] = Field(default_factory=dict)
    model: ModelOptions = Field(default_factory=ModelOptions)
    data: DataOptions = Field(default_factory=DataOptions)
    training: TrainingOptions = Field(default_factory=TrainingOptions)
    guard: GuardOptions = Field(default_factory=GuardOptions)
    dropout: DropoutOptions = Field(default_factory=DropoutOptions)
    evidential: EvidentialOptions = Field(default_factory=EvidentialOptions)
    learned_confidence: ConfidenceOptions = Field(default_factory=ConfidenceOptions)

    @field_validator("shifts", mode="before")
    @classmethod
    def _with_strengths(cls, value: Any) -> Any:
        """From "none", names such as "noise,blur=0.5/1", functions, or a table of strengths."""
        if isinstance(value, Mapping):
            return [(shift, _strengths(strengths)) for shift, strengths in value.items()]
        entries = [value] if callable(value) else _listed(value)
        if not isinstance(entries, list | tuple):
            return entries
        return [_named_strengths(entry) for entry in entries if entry != "none"]

    @property
    def terms(self) -> Terms:
        return Terms(self.threshold, self.ood_share, self.max_rer)

    def as_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1, ensure_ascii=False, default=_described)


def _strengths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Steps.parse(dict(value)).strengths()
    return [value] if isinstance(value, int | float) else value


def _named_strengths(entry: Any) -> tuple[Any, Any]:
    if not isinstance(entry, str) or "=" not in entry:
        return entry, ()
    name, _, strengths = entry.rpartition("=")
    return name, strengths.split("/")


def _described(value: Any) -> str:
    return str(value) if hasattr(value, "__fspath__") else f"<{getattr(value, '__name__', type(value).__name__)}>"
