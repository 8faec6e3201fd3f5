"""Where each method's predictors come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from surefoot.core.pipeline import Predictor, SavedMember
from surefoot.data.splits import FOLDS
from surefoot.methods.recipes import Recipe

# A method has several versions: one for each fold, which never saw that fold, and then this one, which saw them all.
WHOLE = FOLDS


@dataclass(frozen=True)
class BuiltMethod:
    """A method's predictors, before any stage is fitted."""

    recipe: Recipe
    versions: tuple[tuple[Predictor, ...], ...]
    trainings: int = 0
    chosen: str = ""  # its dropout, in words
    seconds: float | None = None  # an image

    @classmethod
    def for_every_fold(cls, recipe: Recipe, predictors: Iterable[Predictor]) -> "BuiltMethod":
        """For predictors that owe nothing to the held-out images."""
        return cls(recipe, (tuple(predictors),) * (WHOLE + 1))


class MethodBuilder(ABC):
    @property
    @abstractmethod
    def usual_methods(self) -> tuple[str, ...]: ...

    @abstractmethod
    def why_unavailable(self, recipe: Recipe) -> str:
        """Why the method cannot be had; empty if it can."""

    def prepare(self, recipes: Sequence[Recipe]) -> None:  # noqa: B027
        """Trains for all these methods at once, so that a cluster has many jobs to share out."""

    @abstractmethod
    def build(self, recipe: Recipe) -> BuiltMethod:
        """Trains and chooses whatever the method needs."""

    def estimate_seconds(self, recipes: Sequence[Recipe], images: int) -> tuple[float, float] | None:
        """To prepare these methods and run them on so many images."""
        return None


@dataclass(frozen=True)
class SavedOutputsBuilder(MethodBuilder):
    members: int

    @property
    def usual_methods(self) -> tuple[str, ...]:
        return ("vanilla", "vanilla+temperature", *(("ensemble", "ensemble+temperature") if self.members > 1 else ()))

    def why_unavailable(self, recipe: Recipe) -> str:
        if recipe.sampled or recipe.lineage != "plain":
            return "it needs the model itself; use surefoot audit"
        return "it needs the outputs of several models" if recipe.ensemble and self.members == 1 else ""

    def build(self, recipe: Recipe) -> BuiltMethod:
        return BuiltMethod.for_every_fold(recipe, map(SavedMember, range(self.members if recipe.ensemble else 1)))
