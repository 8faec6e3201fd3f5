"""Classification: each image is one outcome."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Raw, Rows
from surefoot.core.sample import Sample
from surefoot.core.shift import Warp
from surefoot.core.tally import Outcomes, Tally
from surefoot.core.task import Criterion, Evidence, Scope
from surefoot.metrics.by_image import ByImage
from surefoot.metrics.calibration import Calibration, ClasswiseCalibration
from surefoot.metrics.means import Means
from surefoot.metrics.per_class import Confusion, PerClass
from surefoot.metrics.ranking import ExactRanking
from surefoot.posthoc.deciding.decider import ClaimDecider, Decider
from surefoot.tasks.categorical import Categorical, categorical_outcomes
from surefoot.tasks.claims import claim_outcomes
from surefoot.tasks.classification.report import class_table, fooled_gallery, mistakes_gallery, mistakes_table


@dataclass(frozen=True)
class Classification(Categorical):
    makes_thumbnails = True
    one_row_per_image = True

    @property
    def profile(self) -> Profile:
        headline = ("accuracy", "nll", "ece", "auroc")
        swept = ("accuracy", "confidence", "ece", "nll", "brier", "auroc")
        return Profile("classification", "images", "accuracy", "nll", headline, swept, 1 / len(self.classes))

    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        return functional.cross_entropy(raw, batch.targets)

    def head_loss(self, raw: Raw, batch: Batch, criterion: Criterion) -> Tensor:
        return criterion(raw["logits"], raw["score"], batch.targets)

    def warp(self, targets: Any, warp: Warp) -> Any:
        return targets

    def merge_apart(self, passes: Iterable[Raw], batch: Batch) -> Output:
        output = super().merge_apart(passes, batch)
        if batch.images is None or batch.images.dim() < 4:
            return output
        # In two steps, which export to ONNX at any size and read only a few pixels of a large image.
        small = functional.interpolate(batch.images.flatten(1, -3), (28, 28), mode="bilinear")
        return replace(output, thumbnails=functional.avg_pool2d(small, 4).mean(1).flatten(1).float())

    def rows(self, output: Output, batch: Batch) -> Rows:
        rows = Rows(output.logits, batch.targets, batch.blocks, batch.seeds, spreads=output.spreads)
        return replace(rows, member_logits=output.member_logits, features=output.features, thumbnails=output.thumbnails)

    def outcomes(self, output: Output, batch: Batch) -> Iterable[Outcomes]:
        outcomes = categorical_outcomes(output.logits, batch.targets, *batch.places)
        return [replace(outcomes, score=output.score)]

    def tallies(self, scope: Scope) -> Sequence[type[Tally]]:
        if scope == "unlabelled":
            return [ExactRanking, ByImage]
        details = [PerClass, Confusion] if scope == "detailed" else []
        return [Means, Calibration, ClasswiseCalibration, ExactRanking, *details]

    @property
    def decider(self) -> Decider:
        return Decider({})

    def sample(self, output: Output, batch: Batch, most: int) -> Sample:
        return Sample(output, batch.targets, torch.arange(len(batch), device=output.logits.device))

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        return [class_table(evidence, self.classes), mistakes_table(evidence, self.classes)]

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        return [] if evidence.images.images is None else [mistakes_gallery(evidence, self.classes)]

    def fooled(self, evidence: Evidence) -> Gallery:
        return fooled_gallery(evidence, self.classes)


@dataclass(frozen=True)
class TopClassOnly(Classification):
    """For saved outputs that are just a class and its confidence: rows of (wrong, right, the class)."""

    @property
    def profile(self) -> Profile:
        return replace(super().profile, ranked_by="hit_nll", headline=("accuracy", "hit_nll", "ece", "auroc"))

    @property
    def decider(self) -> Decider:
        return ClaimDecider({})

    def merge(self, passes: Iterable[Raw], batch: Batch) -> Output:
        ((saved,),) = passes
        return Output(saved[:, :2], saved[:, 2].long())

    def merge_apart(self, passes: Iterable[Raw], batch: Batch) -> Output:
        return self.merge(passes, batch)

    def rows(self, output: Output, batch: Batch) -> Rows:
        return Rows(output.logits, (output.claimed == batch.targets).long(), batch.blocks, batch.seeds, output.claimed)

    def outcomes(self, output: Output, batch: Batch) -> Iterable[Outcomes]:
        truth = batch.targets
        correct = torch.zeros_like(batch.blocks, dtype=torch.bool) if truth is None else output.claimed == truth
        return [replace(claim_outcomes(output, correct, *batch.places), truth=truth)]

    def tallies(self, scope: Scope) -> Sequence[type[Tally]]:
        return [tally for tally in super().tallies(scope) if tally is not ClasswiseCalibration]
