"""Where each method's predictors come from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.core.pipeline import SavedMember
from surefoot.core.task import Task
from surefoot.engine.cross_fit import CrossFitted
from surefoot.engine.method import Method
from surefoot.methods import MethodSpec


class MethodBuilder(ABC):
    has_model: bool
    members: int  # for an ensemble
    has_training: bool

    @abstractmethod
    def why_unavailable(self, spec: MethodSpec) -> str:
        """Why the method cannot be had; empty if it can."""

    def prepare(self, specs: Sequence[MethodSpec]) -> None:  # noqa: B027
        """Trains for all these methods at once, so that a cluster has many jobs to share out."""

    @abstractmethod
    def build(self, spec: MethodSpec) -> Method:
        """Trains and chooses whatever the method needs."""

    def estimate_seconds(self, specs: Sequence[MethodSpec], images: int) -> tuple[float, float] | None:
        """To prepare these methods and run them on so many images."""
        return None


@dataclass
class SavedOutputsBuilder(MethodBuilder):
    task: Task
    members: int
    has_model = has_training = False

    def why_unavailable(self, spec: MethodSpec) -> str:
        if spec.sampled or spec.lineage != "plain":
            return "it needs the model itself; use surefoot audit"
        return "it needs the outputs of several models" if spec.ensemble and self.members == 1 else ""

    def build(self, spec: MethodSpec) -> Method:
        members = [SavedMember(number) for number in range(self.members if spec.ensemble else 1)]
        return Method.of(spec, self.task, CrossFitted.same(members))
