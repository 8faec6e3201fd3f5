"""Classification: each image is one outcome."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.digest import OPTIONAL
from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.images import Batch, ImageSet
from surefoot.core.metric import MetricType, Outcomes
from surefoot.core.pipeline import Pipeline, Raw
from surefoot.core.predictions import AnswerSample, LabelledPredictions, Predictions
from surefoot.core.screening import Screening
from surefoot.core.shift import Warp
from surefoot.core.task import Criterion, Evidence, Scope
from surefoot.metrics.by_image import ByImage
from surefoot.metrics.calibration import Calibration, ClasswiseCalibration
from surefoot.metrics.categorical import categorical_outcomes
from surefoot.metrics.class_ranking import BalancedAccuracy, ClassRanking
from surefoot.metrics.means import Means
from surefoot.metrics.per_class import Confusion, PerClass
from surefoot.metrics.ranking import ExactRanking
from surefoot.metrics.screening import ScreeningAnswers, ScreeningCurves, ScreeningMetrics, ScreeningScores
from surefoot.ood.second_opinion import SecondOpinion
from surefoot.tasks.categorical import Categorical
from surefoot.tasks.classification.report import class_table, fooled_gallery, mistakes_gallery, mistakes_table
from surefoot.tasks.deciders import Decider, TopLabelDecider
from surefoot.tasks.screening_decider import ScreeningDecider
from surefoot.tasks.top_label import top_label_outcomes


@dataclass(frozen=True)
class Classification(Categorical):
    """Each image has exactly one class. The network's output is (N, classes) logits.

    Attributes:
        screening: The positive class, if there are two classes or the user has named one.
    """

    screening: Screening | None = field(default=None, metadata=OPTIONAL)
    classifies_images = True
    one_row_per_image = True
    second_opinion = SecondOpinion.name

    @property
    def profile(self) -> Profile:
        headline: tuple[str, ...] = ("accuracy", "nll", "ece", "auroc")
        swept: tuple[str, ...] = ("accuracy", "confidence", "ece", "nll", "brier", "auroc")
        if self.screening:
            headline, swept = (*headline, "class_auroc"), (*swept, "class_auroc", "sensitivity", "specificity")
        chance = 1 / len(self.classes)
        return Profile("classification", "images", "accuracy", "nll", headline, swept, chance, screening=self.screening)

    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        return functional.cross_entropy(raw, batch.targets)

    def head_loss(self, raw: Raw, batch: Batch, criterion: Criterion) -> Tensor:
        return criterion(raw["logits"], raw["score"], batch.targets)

    def warp(self, targets: Any, warp: Warp) -> Any:
        return targets

    def merge_with_members(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        return with_downsampled_input(super().merge_with_members(passes, batch), batch)

    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        names = "logits", "member_logits", "features", "downsampled", "channel_stds", "embedding"
        columns: dict[str, Any] = {name: getattr(output, name) for name in names}
        return LabelledPredictions(**columns, labels=batch.targets, blocks=batch.blocks, seeds=batch.seeds)

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        outcomes = categorical_outcomes(output.logits, batch.targets, *batch.places)
        if output.encoder_label is not None and batch.targets is not None:
            by_encoder = {"encoder_accuracy": (output.encoder_label == batch.targets).float()}
            outcomes = replace(outcomes, losses={**outcomes.losses, **by_encoder})
        return [replace(outcomes, score=output.score)]

    def metric_types(self, scope: Scope) -> Sequence[MetricType]:
        if scope == "unlabelled":
            return [ExactRanking, ByImage]
        details = [PerClass, Confusion] if scope == "detailed" else []
        return [Means, Calibration, ExactRanking, BalancedAccuracy, *self._class_metrics(scope), *details]

    def _class_metrics(self, scope: Scope) -> Sequence[MetricType]:
        """The metrics of each class's probability, or of the positive class."""
        if self.screening is None:
            return [ClasswiseCalibration, ClassRanking]
        accumulator = ScreeningCurves if scope == "detailed" else ScreeningScores
        return [ClasswiseCalibration, ScreeningMetrics(accumulator, self.screening)]

    @property
    def training_settings(self) -> object:
        return replace(self, screening=None)

    @property
    def decider(self) -> Decider:
        return ScreeningDecider.of(self.screening) if self.screening and self.screening.adapts_guard else Decider()

    def input_requirements(self, held_out: ImageSet, pipeline: Pipeline) -> tuple[str, Mapping[str, Any]]:
        if self.screening is None or self.screening.prevalence is None:
            return "", {}
        positives = f"{self.screening.prevalence * 100:g}% are “{self.classes[self.screening.positive]}”"
        return f"The guard's probabilities are for images of which {positives}.", {}

    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        return AnswerSample(output, batch.targets, torch.arange(len(batch), device=output.logits.device))

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        return [class_table(evidence, self.classes), mistakes_table(evidence, self.classes)]

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        return [] if evidence.images.images is None else [mistakes_gallery(evidence, self.classes)]

    def unknowns_gallery(self, evidence: Evidence) -> Gallery:
        return fooled_gallery(evidence, self.classes)


@dataclass(frozen=True)
class TopClassOnly(Classification):
    """Classification from saved outputs that hold only the predicted class and its confidence.

    Each saved row holds the logit of being wrong, the logit of being right, and the class.
    """

    second_opinion = ""

    @property
    def profile(self) -> Profile:
        return replace(super().profile, ranked_by="hit_nll", headline=("accuracy", "hit_nll", "ece", "auroc"))

    @property
    def decider(self) -> Decider:
        return TopLabelDecider()

    def merge(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        ((saved,),) = passes
        return Predictions(saved[:, :2], saved[:, 2].long())

    def merge_with_members(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        return self.merge(passes, batch)

    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        right = (output.top_label == batch.targets).long()
        return LabelledPredictions(
            output.logits, output.top_label, labels=right, blocks=batch.blocks, seeds=batch.seeds
        )

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        truth = batch.targets
        correct = torch.zeros_like(batch.blocks, dtype=torch.bool) if truth is None else output.top_label == truth
        return [replace(top_label_outcomes(output, correct, *batch.places), truth=truth)]

    def _class_metrics(self, scope: Scope) -> Sequence[MetricType]:
        return [] if self.screening is None else [ScreeningMetrics(ScreeningAnswers, self.screening)]


def with_downsampled_input(output: Predictions, batch: Batch) -> Predictions:
    """Add each image in grey and at 7×7, if the batch has images."""
    if batch.images is None or batch.images.dim() < 4:
        return output
    # Downsampling in two steps exports to ONNX at any size, and reads only a few pixels of a large image.
    small = functional.interpolate(batch.images.flatten(1, -3), (28, 28), mode="bilinear")
    return replace(output, downsampled=functional.avg_pool2d(small, 4).mean(1).flatten(1).float())
