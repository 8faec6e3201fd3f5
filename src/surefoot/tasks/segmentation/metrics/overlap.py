"""Measures the overlap of predicted masks with the truth, over all images and image by image."""

from typing import Any

import torch
from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.metric import Evaluation, Layout, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics import curves
from surefoot.metrics.calibration import calibration_error
from surefoot.metrics.intervals import in_unit_range, mean_over_classes, recentred
from surefoot.metrics.overlap import dice_by_class, iou_by_class
from surefoot.metrics.ranking import Ranked
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import effective_sample_size
from surefoot.tasks.segmentation.metrics.counts import Piece, counted
from surefoot.tasks.segmentation.metrics.expected_dice import (
    ClassTotals,
    cross_fitted_expected_dice,
    expected_dice,
)
from surefoot.tasks.segmentation.pixels import VOID, stacked_at


@reports(
    "overlap",
    MetricInfo("miou", "mIoU", "higher", "decimal", "Intersection over union with the truth, averaged over classes."),
    MetricInfo(
        "foreground_iou", "foreground IoU", "higher", "decimal", "IoU pooled over all classes but the background."
    ),
)
class Overlap(Metric):
    """Computes `miou` over the classes in the truth or the prediction, and `foreground_iou` from their pooled pixels.

    The detail `iou` holds each class's value and interval. `class_blocks` counts the blocks whose truth holds each
    class. `iou_by_block` is (2, blocks, classes): the intersections and the unions.
    """

    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        self.add_to_block(piece.block, pixels=torch.stack([counts.found, counts.true, counts.pixels.sum((1, 2))]))
        if not self.kept:
            self.keep(foreground=piece.foreground)

    def compute(self, resampling: Resampling) -> Evaluation:
        foreground = self.column("foreground")[: self.layout.classes]
        shared, true, predicted = resampling.weights @ self.total("pixels").transpose(0, 1)
        union = true + predicted - shared
        pooled = shared[:, foreground].sum(1) / union[:, foreground].sum(1)
        each = iou_by_class(shared, true, predicted)
        hits, truth, given = self.total("pixels").unbind(1)
        unions = truth + given - hits
        # Stray pixels of a class turn up in any image, but only the images that hold it show how it can be missed.
        sample_size = effective_sample_size(truth.where(truth.any(0), unions), resampling)
        pooled_size = effective_sample_size(truth[:, foreground].sum(1), resampling)
        metrics = {
            "miou": mean_over_classes(each.nanmean(1), resampling, each[0], sample_size),
            "foreground_iou": in_unit_range(pooled, resampling, pooled_size),
        }
        by_class = [in_unit_range(column, resampling, own) for column, own in zip(each.T, sample_size, strict=True)]
        details = {
            "iou": torch.tensor([[one.value, one.low, one.high] for one in by_class]),
            "class_blocks": (truth > 0).sum(0),
            "iou_by_block": torch.stack([hits, unions]),
        }
        return Evaluation(metrics, details)


@reports(
    "overlap",
    MetricInfo(
        "dice", "Dice", "higher", "decimal", "Overlap with the truth, averaged over cases and foreground classes."
    ),
    MetricInfo("foreground_ece", "foreground ECE", "lower", "percent", "ECE over what is predicted as foreground."),
    MetricInfo(
        "case_aurc", "case AURC", "lower", "decimal", "1 − Dice of the accepted cases, averaged over coverages."
    ),
)
class Cases(Metric):
    """Computes the metrics that need all of an image's pixels together. It keeps a few numbers for each image (case).

    `dice` averages each foreground class over the cases whose truth or prediction holds it, and then over the classes.
    `foreground_ece` is the ECE of the pixels that are predicted as foreground. `case_aurc` is the AURC with 1 − Dice as
    the risk, where cases are accepted in order of the Dice that their probabilities lead one to expect.

    The detail `cases` has a row for each case with the `columns` below, of which `quality` is the calibrated expected
    Dice. `dice` holds each class's value. `foreground_gap` is confidence less accuracy over the predicted foreground.
    """

    columns = ("position", "block", "pixels", "accuracy", "dice", "ece", "foreground_ece", "agreement", "quality")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._totals: Tensor | int = 0  # the running totals of the current image
        self._peaks: list[Tensor] = []

    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        assert outcomes.probs is not None
        probs = outcomes.probs()
        totals = counts.true, probs.sum(0).to(counts.true.device), counts.pixels.sum(2)
        self._totals = torch.column_stack([*totals, counts.pixels[..., 1], counts.confidence.sum(2)]) + self._totals
        self._peaks.append(probs.amax(0))
        if piece.last:
            self._finish_image(self._totals, piece)
            self._totals, self._peaks = 0, []

    def _finish_image(self, table: Tensor, piece: Piece) -> None:
        """Record an image. Each class's row holds true pixels, summed probability, and three sums for each bin."""
        block, foreground = piece.block.to(table.device), to_device(piece.foreground, table.device)
        (true, mass), (counts, hits, confidence) = table[:, :2].T, table[:, 2:].chunk(3, dim=1)
        predicted = counts.sum(1)
        dice = dice_by_class(hits.sum(1), true, predicted, foreground)
        gaps = hits - confidence
        foreground_bins = (torch.stack([gaps, counts, confidence]) * foreground[:, None]).sum(1)
        self.add_to_block(block, dice=dice.nan_to_num(), present=~dice.isnan(), foreground_bins=foreground_bins)
        figures = [
            true.sum(),
            hits.sum() / true.sum(),
            dice.nanmean(),
            gaps.sum(0).abs().sum() / true.sum(),
            foreground_bins[0].abs().sum() / foreground_bins[1].sum(),
            table.new_full((), torch.nan) if piece.agreement is None else piece.agreement.to(table.device),
        ]
        if not self.kept:
            self.keep(foreground=piece.foreground)
        peak = torch.stack(self._peaks).amax(0).to(table.device).clamp(max=0.5)
        totals = ClassTotals(predicted, confidence.sum(1), mass, peak / (1 - peak))
        self.keep(
            cases=torch.stack([piece.position[0].to(table.device), block[0], *figures])[None],
            totals=torch.stack(totals).float()[None],
            real_dice=dice.float()[None],
        )

    def compute(self, resampling: Resampling) -> Evaluation:
        weights, cases = resampling.weights, self.column("cases")
        labelled = cases[:, self.columns.index("pixels")] > 0
        if not labelled.any():
            return Evaluation()
        cases, totals = cases[labelled], ClassTotals(*self.column("totals")[labelled].unbind(1))
        foreground, blocks = self.column("foreground")[: self.layout.classes], cases[:, self.columns.index("block")]
        quality = cross_fitted_expected_dice(totals, self.column("real_dice")[labelled], foreground, blocks.long())
        cases = torch.column_stack([cases, quality])
        dice = (weights @ self.total("dice")) / (weights @ self.total("present"))
        ranked = _ranked_cases(cases, expected_dice(totals, foreground, None).double())
        gaps, counts, confidences = self.total("foreground_bins").unbind(1)
        exact = curves.aurc(*ranked.levels[1:])
        coarse = curves.aurc(*ranked.resampled(weights, 64))
        sample_size = effective_sample_size(self.total("present"), resampling)
        metrics = {
            "dice": mean_over_classes(dice.nanmean(1), resampling, dice[0], sample_size),
            "foreground_ece": calibration_error(gaps, counts, confidences, resampling),
            "case_aurc": in_unit_range(
                recentred(exact, coarse), resampling, ranked.effective_sizes(resampling).answers
            ),
        }
        gap = -gaps.sum() / counts.sum()
        return Evaluation(metrics, {"cases": cases[cases[:, 0].argsort()], "dice": dice[0], "foreground_gap": gap})


def agreement(masks: Any, foreground: Tensor, votes: Tensor, passes: int) -> Tensor:
    """Compute each image's Dice between pairs of passes (Roy et al. 2019), averaged over the foreground classes.

    `votes` is (images, classes, *spatial): how many passes predict each class. Classes that no pass predicts are left
    out, and the result is NaN if none is left.
    """
    labelled = to_device(stacked_at(masks, votes.shape[2:]), votes.device).clamp(max=0).sub_(VOID).float()
    votes = votes.mul_(labelled[:, None]).flatten(2)
    named = votes.sum(2)
    dice = (votes.square_().sum(2) - named) / (named * (passes - 1))
    return dice.where(to_device(foreground, dice.device), torch.nan).nanmean(1)


def _ranked_cases(cases: Tensor, quality: Tensor) -> Ranked:
    """Order cases by quality. Each counts as right by its Dice and as wrong by the rest; an empty one is right."""
    block, dice = (cases[:, Cases.columns.index(name)] for name in ("block", "dice"))
    dice = dice.nan_to_num(1)
    right, wrong = ([quality, torch.full_like(dice, side), share, block] for side, share in ((1, dice), (0, 1 - dice)))
    answers = torch.cat([torch.stack(right), torch.stack(wrong)], dim=1)
    return Ranked(answers, answers)
