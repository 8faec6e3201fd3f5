"""Measures the overlap of predicted masks with the truth, over all images and image by image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.metric import Evaluation, MetricInfo, Resampling
from surefoot.metrics import curves
from surefoot.metrics.calibration import calibration_error
from surefoot.metrics.intervals import in_unit_range, mean_over_classes, recentred
from surefoot.metrics.overlap import dice_by_class, iou_by_class
from surefoot.metrics.ranking import Ranked
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import effective_sample_size
from surefoot.tasks.segmentation.metrics.counts import FromTables, by_class
from surefoot.tasks.segmentation.metrics.expected_dice import (
    ClassTotals,
    cross_fitted_expected_dice,
    expected_dice,
)
from surefoot.tasks.segmentation.metrics.pieces import Piece
from surefoot.tasks.segmentation.pixels import VOID, stacked_at


class _WithForeground(FromTables):
    """Keeps the marks of the foreground classes."""

    def labels(self, piece: Piece) -> dict[str, Tensor]:
        if not self.kept:
            self.keep(foreground=piece.foreground)
        return super().labels(piece)

    @property
    def foreground(self) -> Tensor:
        return self.kept["foreground"][0]


@reports(
    "overlap",
    MetricInfo("miou", "mIoU", "higher", "decimal", "Intersection over union with the truth, averaged over classes."),
    MetricInfo(
        "foreground_iou", "foreground IoU", "higher", "decimal", "IoU pooled over all classes but the background."
    ),
)
class Overlap(_WithForeground):
    """Computes `miou` over the classes in the truth or the prediction, and `foreground_iou` from their pooled pixels.

    The detail `iou` holds each class's value and interval. `class_blocks` counts the blocks whose truth holds each
    class. `iou_by_block` is (2, blocks, classes): the intersections and the unions.
    """

    reads = ("pixels", "true")

    def add_images(self, blocks: Tensor, tables: Mapping[str, Tensor]) -> None:
        self.add_rows(blocks, pixels=by_class(tables))

    def values(self, resampling: Resampling) -> dict[str, float]:
        each, pooled = self._ious(resampling)
        return {"miou": each[0].nanmean().item(), "foreground_iou": pooled[0].item()}

    def _ious(self, resampling: Resampling) -> tuple[Tensor, Tensor]:
        """Return the IoU of each class and that of the foreground, under each row of the bootstrap's weights."""
        counts = resampling.weights @ self.total("pixels").transpose(0, 1)
        return iou_by_class(*counts), iou_by_class(*counts[..., self.foreground].sum(2))

    def compute(self, resampling: Resampling) -> Evaluation:
        foreground, (each, pooled) = self.foreground, self._ious(resampling)
        hits, truth, given = self.total("pixels").unbind(1)
        unions = truth + given - hits
        # Stray pixels of a class turn up in any image, but only the images that hold it show how it can be missed.
        sample_size = effective_sample_size(truth.where(truth.any(0), unions), resampling)
        pooled_size = effective_sample_size(truth[:, foreground].sum(1), resampling)
        metrics = {
            "miou": mean_over_classes(each.nanmean(1), resampling, each[0], sample_size),
            "foreground_iou": in_unit_range(pooled, resampling, pooled_size),
        }
        estimates = [in_unit_range(column, resampling, own) for column, own in zip(each.T, sample_size, strict=True)]
        details = {
            "iou": torch.tensor([[one.value, one.low, one.high] for one in estimates]),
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
class Cases(_WithForeground):
    """Computes the metrics that need all of an image's pixels together. It keeps a few numbers for each image (case).

    `dice` averages each foreground class over the cases whose truth or prediction holds it, and then over the classes.
    `foreground_ece` is the ECE of the pixels that are predicted as foreground. `case_aurc` is the AURC with 1 − Dice as
    the risk, where cases are accepted in order of the Dice that their probabilities lead one to expect.

    The detail `cases` has a row for each case with the `columns` below, of which `quality` is the calibrated expected
    Dice. `dice` holds each class's value. `foreground_gap` is confidence less accuracy over the predicted foreground.
    """

    columns = ("position", "block", "pixels", "accuracy", "dice", "ece", "foreground_ece", "agreement", "quality")
    reads = ("pixels", "confidence", "true", "others", "peak")

    def labels(self, piece: Piece) -> dict[str, Tensor]:
        agreed = {} if piece.agreement is None else {"agreement": piece.agreement}
        return super().labels(piece) | {"positions": piece.outcomes.positions} | agreed

    def add_images(self, blocks: Tensor, tables: Mapping[str, Tensor]) -> None:
        foreground = to_device(self.foreground, blocks.device)
        found, true, predicted = by_class(tables).unbind(1)
        counts, confidence = tables["pixels"].sum(3), tables["confidence"].sum(3)  # (images, classes, bins)
        gaps, pixels = tables["pixels"][..., 1] - confidence, true.sum(1)
        dice = dice_by_class(found, true, predicted, foreground)
        foreground_bins = (torch.stack([gaps, counts, confidence], 1) * foreground[:, None]).sum(2)
        self.add_rows(blocks, dice=dice.nan_to_num(), present=dice.isfinite().double(), foreground_bins=foreground_bins)
        figures = [
            pixels,
            found.sum(1) / pixels,
            dice.nanmean(1),
            gaps.sum(1).abs().sum(1) / pixels,
            foreground_bins[:, 0].abs().sum(1) / foreground_bins[:, 1].sum(1),
            tables.get("agreement", torch.full_like(pixels, torch.nan)),
        ]
        # A peak matters only for a class that is predicted nowhere, and whose probability is thus at most one half.
        overlap, peak = confidence.sum(2), tables["peak"]
        totals = ClassTotals(predicted, overlap, overlap + tables["others"].sum(2), peak / (1 - peak))
        self.keep(
            cases=torch.column_stack([tables["positions"], blocks, *figures]),
            totals=totals.stacked.float(),
            real_dice=dice.float(),
        )

    def values(self, resampling: Resampling) -> dict[str, float]:
        cases, totals, _ = self._labelled_cases()
        if not len(cases):
            return {}
        gaps, counts, _ = self.total("foreground_bins").sum(0)
        values = {
            "dice": self._dice(resampling)[0].nanmean(),
            "foreground_ece": gaps.abs().sum() / counts.sum(),
            "case_aurc": curves.aurc(*_ranked_cases(cases, totals, self.foreground).levels[1:]),
        }
        return {name: value.item() for name, value in values.items()}

    def _labelled_cases(self) -> tuple[Tensor, ClassTotals, Tensor]:
        """Return the rows, the totals and each class's Dice, of the cases that have a labelled pixel."""
        labelled = self.column("cases")[:, self.columns.index("pixels")] > 0
        cases, totals, real_dice = (self.column(name)[labelled] for name in ("cases", "totals", "real_dice"))
        return cases, ClassTotals(*totals.unbind(1)), real_dice

    def _dice(self, resampling: Resampling) -> Tensor:
        return (resampling.weights @ self.total("dice")) / (resampling.weights @ self.total("present"))

    def compute(self, resampling: Resampling) -> Evaluation:
        cases, totals, real_dice = self._labelled_cases()
        if not len(cases):
            return Evaluation()
        blocks = cases[:, self.columns.index("block")].long()
        cases = torch.column_stack([cases, cross_fitted_expected_dice(totals, real_dice, self.foreground, blocks)])
        dice, ranked = self._dice(resampling), _ranked_cases(cases, totals, self.foreground)
        gaps, counts, confidences = self.total("foreground_bins").unbind(1)
        exact = curves.aurc(*ranked.levels[1:])
        coarse = curves.aurc(*ranked.resampled(resampling, 64))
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


def _ranked_cases(cases: Tensor, totals: ClassTotals, foreground: Tensor) -> Ranked:
    """Order cases by expected Dice. Each is right by its Dice and wrong by the rest; an empty one is right."""
    quality = expected_dice(totals, foreground, None).double()
    block, dice = (cases[:, Cases.columns.index(name)] for name in ("block", "dice"))
    dice = dice.nan_to_num(1)
    right, wrong = ([quality, torch.full_like(dice, side), share, block] for side, share in ((1, dice), (0, 1 - dice)))
    answers = torch.cat([torch.stack(right), torch.stack(wrong)], dim=1)
    return Ranked(answers, answers)
