"""A method in a run: its specification, and the pipelines that carry it out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from surefoot.core.images import Batch
from surefoot.core.metric import MetricType, Outcomes
from surefoot.core.pipeline import Pipeline, Predictor
from surefoot.core.predictions import Predictions
from surefoot.core.shift import Shift
from surefoot.core.task import Scope, Task
from surefoot.engine.cross_fit import CrossFitted, Fold
from surefoot.engine.findings import MethodInfo
from surefoot.methods import MethodSpec


class Evaluator(Protocol):
    """What turns predictions into metrics: the task itself, or a guard's stand-in for it."""

    def metric_types(self, scope: Scope) -> Sequence[MetricType]: ...

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]: ...


@dataclass(frozen=True)
class Method:
    """A builder makes it without stages, and `Fitter` adds those."""

    spec: MethodSpec
    pipelines: CrossFitted[Pipeline]
    trainings: int = 0  # networks that had to be trained, beyond the baseline's
    chosen: str = ""  # what its builder chose, such as a dropout rate, in words
    seconds: float | None = None  # of inference for one image
    embedding_seconds: float = 0  # that the encoder adds to those, if a stage needs the embedding
    is_baseline: bool = False  # the first method, whose failures the report looks into
    key: str = ""  # changes whenever its predictions could
    evaluators: CrossFitted[Evaluator] | None = None  # where it is not evaluated as the task evaluates
    # Where a stage is fitted on shifted copies: by family of shift, the pipelines that were fitted without it.
    unseen: Mapping[str, CrossFitted[Pipeline]] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: MethodSpec, task: Task, predictors: CrossFitted[Sequence[Predictor]]) -> Self:
        return cls(spec, predictors.map(lambda each: Pipeline(tuple(each), task.merge)))

    def pipeline(self, fold: Fold, shift: Shift | None) -> Pipeline:
        """The one that has seen neither this fold nor any shift like this one."""
        return self.unseen.get(shift.family if shift else "", self.pipelines)[fold]

    @property
    def info(self) -> MethodInfo:
        """What the findings say of it."""
        spec, pipeline = self.spec, self.pipelines.full
        fitted = "; ".join(filter(None, [self.chosen, *(stage.summary for stage in pipeline.stages)]))
        networks, passes = len(pipeline.predictors), sum(predictor.passes for predictor in pipeline.predictors)
        encoders = int(pipeline.embedder is not None)
        seconds = None if self.seconds is None else self.seconds + self.embedding_seconds
        return MethodInfo(
            spec.name, spec.description, networks + encoders, passes + encoders, self.trainings, seconds, fitted
        )
