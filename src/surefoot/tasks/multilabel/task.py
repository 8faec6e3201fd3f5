"""Multi-label classification: each tag that a method gives is one outcome."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.core.estimator import Estimator
from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.images import Batch
from surefoot.core.metric import Metric, Outcomes, sums_by_cell
from surefoot.core.odds import log_odds_of_pair
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import AnswerSample, LabelledPredictions, Predictions
from surefoot.core.shift import Warp
from surefoot.core.task import Evidence, ImageOutcomes, Scope
from surefoot.metrics.by_image import ByImage
from surefoot.metrics.calibration import Calibration
from surefoot.metrics.means import Means
from surefoot.metrics.ranking import ExactRanking
from surefoot.predictors.mixture import mix, with_absent_class
from surefoot.tasks.categorical import Categorical
from surefoot.tasks.classification.report import fooled_gallery
from surefoot.tasks.classification.task import with_downsampled_input
from surefoot.tasks.deciders import Decider
from surefoot.tasks.multilabel import report
from surefoot.tasks.multilabel.estimators import for_labels
from surefoot.tasks.multilabel.metrics import (
    DetailedLabelRanking,
    LabelCalibration,
    LabelCounts,
    LabelLosses,
    LabelOutcomes,
    LabelRanking,
    nll_by_image,
)
from surefoot.tasks.multilabel.options import TAG_THRESHOLD
from surefoot.tasks.multilabel.tags import LabelDecisions, TagDecider, marked_labels
from surefoot.tasks.top_label import top_label_outcomes


@dataclass(frozen=True)
class MultiLabel(Categorical):
    """An image has any number of labels. The network's output is (N, labels) logits, each the input of a sigmoid.

    `tags.py` says what an answer is, and what the predictions hold.

    Attributes:
        outputs: The network's output for each label, if the data does not annotate all of them.
        tag_threshold: The probability above which the model as it is gives a label.
    """

    outputs: tuple[int, ...] = ()
    tag_threshold: float = TAG_THRESHOLD
    takes_heads = False
    one_row_per_image = True

    @property
    def profile(self) -> Profile:
        return Profile(
            "multi-label classification",
            "tags",
            quality="map",
            ranked_by="nll",
            headline=("map", "precision", "recall", "macro_f1", "nll", "ece"),
            swept=("map", "precision", "recall", "ece", "nll", "auroc"),
            chance=0.5,
            calibrators=("platt",),
            selective=True,
            telltale="class_auroc",
            brief=("macro_f1",),
            truths="true labels",
        )

    @property
    def training_settings(self) -> object:
        return self.classes, self.outputs

    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        logits = self._judged(raw)
        return functional.binary_cross_entropy_with_logits(logits, to_device(batch.targets, logits.device).float())

    def warp(self, targets: Any, warp: Warp) -> Any:
        return targets

    def _judged(self, logits: Tensor) -> Tensor:
        """Pick the labels' outputs from the last axis."""
        return logits[..., list(self.outputs)] if self.outputs else logits

    def mixed(self, passes: Iterable[Tensor], batch: Batch) -> Predictions:
        """Average each label's probability, as that of the second of two classes."""
        pairs = (with_absent_class(self._judged(each)) for each in passes)
        return self.predictions(log_odds_of_pair(mix(pairs, information=False).logits))

    def predictions(self, log_odds: Tensor) -> Predictions:
        """Return the predictions of a model with these (images, labels) log-odds."""
        own = log_odds > float(np.float32(np.log(self.tag_threshold / (1 - self.tag_threshold))))
        return Predictions(log_odds, extras={"raw": log_odds, "own": own, "tagged": own})

    def merge_with_members(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        output = super().merge_with_members(passes, batch)
        assert output.member_logits is not None
        return with_downsampled_input(replace(output, member_logits=self._judged(output.member_logits)), batch)

    def adapted(self, estimator: Estimator) -> Estimator:
        return for_labels(estimator)

    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        """Return a row for each image. The gate takes its likeliest true label for its class."""
        present = to_device(batch.targets, output.logits.device)
        columns: dict[str, Any] = {name: getattr(output, name) for name in ("member_logits", "features", "downsampled")}
        likeliest = (output.logits.sigmoid() + present).argmax(1)
        return LabelledPredictions(
            output.logits, **columns, labels=likeliest, multi_hot=present, blocks=batch.blocks, seeds=batch.seeds
        )

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        present, (positions, blocks) = _present(output, batch), batch.places
        tags = marked_labels(output, output.extras["tagged"], present)
        correct = torch.zeros_like(tags.images, dtype=torch.bool) if tags.truth is None else tags.truth >= 0
        outcomes = top_label_outcomes(tags.output, correct, positions[tags.images], blocks[tags.images])
        if present is None:
            return [outcomes]
        tables = output.logits, output.extras["raw"], output.extras["tagged"], present
        return [replace(outcomes, extras={"labels": LabelOutcomes(*tables, positions, blocks)})]

    def missed(self, output: Predictions, batch: Batch) -> Tensor:
        return (to_device(batch.targets, output.logits.device) & ~output.extras["tagged"]).sum(1)

    def class_counts(self, outcomes: Outcomes) -> tuple[Tensor, Tensor]:
        labels: LabelOutcomes = outcomes.extras["labels"]
        return labels.positions, torch.stack([labels.tagged & labels.present, labels.present, labels.tagged], 2)

    def losses_by_image(self, output: Predictions, batch: Batch, images: int) -> Tensor:
        losses = nll_by_image(output.logits, to_device(batch.targets, output.logits.device))
        return torch.stack([sums_by_cell(batch.places[0], images, each).double() for each in (losses, None)])

    def metric_types(self, scope: Scope) -> Sequence[type[Metric]]:
        if scope == "unlabelled":
            return [ExactRanking, ByImage]
        ranking = DetailedLabelRanking if scope == "detailed" else LabelRanking
        return [ranking, LabelCounts, LabelLosses, LabelCalibration, Means, Calibration, ExactRanking]

    @property
    def decider(self) -> Decider:
        return TagDecider()

    @property
    def class_groups(self) -> Mapping[str, Sequence[int]]:
        return {"labels": range(len(self.classes))}

    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        return marked_labels(output, output.extras["tagged"], _present(output, batch))

    def sample_positives(self, output: Predictions, batch: Batch, most: int, classes: Tensor) -> AnswerSample:
        present = to_device(batch.targets, output.logits.device)
        return marked_labels(output, present & to_device(classes, present.device), present)

    def sample_negatives(self, output: Predictions, batch: Batch, classes: Tensor) -> AnswerSample:
        present = to_device(batch.targets, output.logits.device)
        return marked_labels(output, ~present & classes, present)

    def false_alarms(self, sample: AnswerSample, raised: Tensor, classes: Tensor, images: int) -> tuple[Tensor, Tensor]:
        return sample.by_image(raised, images), sample.by_image(torch.ones_like(raised), images)

    def image_outcomes(self, output: Predictions, batch: Batch, decider: Estimator) -> ImageOutcomes:
        decisions, present = LabelDecisions.of(output, decider), _present(output, batch)
        events = {"images_referred": ~decisions.accepted.all(1)}
        if output.novelty is not None:  # an unfamiliar image is referred even if it has no tag
            events["unfamiliar"] = decisions.unfamiliar
        return ImageOutcomes(
            events, present, None if present is None else present & ~decisions.tagged & decisions.accepted
        )

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        return report.tables(evidence, self.classes, self.tag_threshold)

    def notes(self, evidence: Evidence) -> Sequence[str]:
        return report.notes(evidence, self.classes, self.tag_threshold)

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        return [] if evidence.images.images is None else report.mistake_galleries(evidence, self.classes)

    def unknowns_gallery(self, evidence: Evidence) -> Gallery:
        return fooled_gallery(evidence, self.classes, torch.sigmoid)


def _present(output: Predictions, batch: Batch) -> Tensor | None:
    return None if batch.targets is None else to_device(batch.targets, output.logits.device)
