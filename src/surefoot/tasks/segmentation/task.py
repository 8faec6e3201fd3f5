"""Semantic segmentation: each pixel that is not void is one outcome."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.columns import join
from surefoot.core.devices import to_device
from surefoot.core.exhibits import Gallery, Profile, Table
from surefoot.core.images import Batch
from surefoot.core.metric import Metric, Outcomes, places_above
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import AnswerSample, LabelledPredictions, Predictions
from surefoot.core.row_sample import RowSample
from surefoot.core.seeds import reseed
from surefoot.core.shift import Warp
from surefoot.core.task import Criterion, Evidence, Scope
from surefoot.metrics.by_image import SampledByImage
from surefoot.ood.second_opinion import SecondOpinion
from surefoot.predictors.mixture import mix
from surefoot.tasks.categorical import Categorical
from surefoot.tasks.deciders import Decider, PixelDecider
from surefoot.tasks.segmentation.metrics.counts import (
    PixelCalibration,
    PixelClasswiseCalibration,
    PixelMeans,
    PixelRanking,
    PixelsByClass,
    by_class,
)
from surefoot.tasks.segmentation.metrics.overlap import Cases, Overlap, agreement
from surefoot.tasks.segmentation.metrics.pieces import pixel_outcomes
from surefoot.tasks.segmentation.metrics.sampling import drawn_pixels
from surefoot.tasks.segmentation.models.loss import cross_entropy, on_one_grid, soft_dice
from surefoot.tasks.segmentation.pixels import VOID, Maps, batch_spans, warped_masks
from surefoot.tasks.segmentation.quality import DiceQuality
from surefoot.tasks.segmentation.report.galleries import case_galleries, fooled_gallery, risk_gallery
from surefoot.tasks.segmentation.report.maps import maps_of, write_maps
from surefoot.tasks.segmentation.report.tables import case_table, class_table

_BATCH_VALUES = 1 << 22
_MOST_VOID = 0.01  # the share of a patch that may be void


@dataclass(frozen=True)
class Segmentation(Categorical):
    """Each pixel has one class.

    Passes are averaged and calibrated at the network's resolution, and then evaluated at the mask's.

    Attributes:
        background: The class that the foreground metrics leave out, or None if there is no such class.
        dice_loss: The weight of the Dice loss in training. Cross-entropy has the weight 1.
        maps: A folder to write the recommended method's maps to.
    """

    background: int | None = 0
    dice_loss: float = 0.0
    maps: str = field(default="", compare=False)  # not part of the cache keys
    small_outputs = False
    second_opinion, embeds_patches = SecondOpinion.name, True

    @property
    def profile(self) -> Profile:
        headline = ("miou", "dice", "nll", "ece", "foreground_ece", "auroc")
        swept = ("miou", "foreground_iou", "accuracy", "ece", "nll", "auroc")
        profile = Profile("segmentation", "pixels", "miou", "nll", headline, swept, 0, telltale="foreground_iou")
        brief = ("dice",) if self.background is None else ("dice", "foreground_ece")
        axes = "A volume's axes were in another order in training: task.axes is xyz for nibabel, zyx for SimpleITK."
        return replace(profile, brief=brief, background=self.background, pitfalls=(axes,))

    @property
    def foreground(self) -> Tensor:
        """(classes,) booleans that are True for every class but the background."""
        return torch.arange(len(self.classes)) != (VOID if self.background is None else self.background)

    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        masks, logits = on_one_grid(batch, raw)
        log_probs = logits.log_softmax(1)
        loss = cross_entropy(log_probs, masks)
        return loss + self.dice_loss * soft_dice(log_probs, masks, self.background) if self.dice_loss else loss

    def head_loss(self, raw: Raw, batch: Batch, criterion: Criterion) -> Tensor:
        masks, logits, score = on_one_grid(batch, raw["logits"], raw["score"][:, None])
        loss = criterion(logits, score[:, 0], masks)
        if self.dice_loss:
            loss = loss + self.dice_loss * soft_dice(logits.log_softmax(1), masks, self.background)
        return loss

    def warp(self, targets: Any, warp: Warp) -> Any:
        if targets is None:
            return None
        if isinstance(targets, Tensor):
            return warped_masks(targets, warp, slice(None))
        return join([warped_masks(mask[None], warp, slice(at, at + 1)) for at, mask in enumerate(targets)])

    def flipped_back(self, raw: Raw, axes: tuple[int, ...]) -> Raw:
        return raw.flip(axes) if axes else raw

    def mixed(self, passes: Iterable[Tensor], batch: Batch) -> Predictions:
        singly = (one for chunk in passes for one in chunk.split(1))  # maps are large, and the cache is small
        output = mix(singly, information=bool(self.maps), votes=batch.targets is not None)
        output = replace(output, logits=output.logits.contiguous())  # channels-last would slow every later step
        if batch.targets is None:  # saved maps have no other size to be judged at
            return replace(output, full_size=batch.images is None)
        extras = output.extras and {"agreement": agreement(batch.targets, self.foreground, **output.extras)}
        return replace(
            output, extras=extras, full_size=all(each.shape == output.logits.shape[2:] for each in batch.targets)
        )

    def known_patches(self, batch: Batch, grid: Sequence[int]) -> Tensor:
        """Leave out the patches with void pixels, since those may show the very things that the model does not know."""
        void = ((mask == VOID).float()[None] for mask in batch.targets)
        return torch.cat([functional.adaptive_avg_pool2d(each, (grid[0], grid[1])) for each in void]) <= _MOST_VOID

    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        """Return a row for each labelled pixel. Of a large image, only those that the engine could keep are made."""
        if (members := output.member_logits) is not None:  # stacked as extra channels, to get the same pixels
            stacked = Predictions(torch.cat([output.logits, members.flatten(1, 2)], 1))
            rows = self.calibration_rows(stacked, batch, max_seed)
            split = rows.logits.unflatten(1, (-1, members.shape[2]))
            return replace(rows, logits=split[:, 0], member_logits=split[:, 1:])
        sample = RowSample()
        for span in batch_spans(output, batch):
            logits, masks = span.of(output.logits), span.masks(batch).flatten()  # the masks stay on the CPU
            pixels = torch.arange(span.run.start, span.run.stop, device=logits.device)
            seeds = reseed(pixels + batch.seeds[span.images, None], "pixels").flatten()
            wanted = masks if max_seed is None else masks.masked_fill(seeds > max_seed, VOID)
            places = to_device(places_above(wanted, VOID), logits.device)
            images, truth = places // len(pixels), to_device(masks, logits.device)[places].long()
            chosen, blocks = logits[images, :, places % len(pixels)], batch.blocks[span.images][images]
            sample.add(LabelledPredictions(chosen, labels=truth, blocks=blocks, seeds=seeds[places]))
        return sample.rows()

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        return pixel_outcomes(output, batch, self.foreground)

    def class_counts(self, outcomes: Outcomes) -> tuple[Tensor, Tensor] | None:
        if (piece := outcomes.extras.get("piece")) is None:
            return None
        tables = {name: piece.table(name, piece.known_bins) for name in ("pixels", "true")}
        return piece.outcomes.positions[:, 0], by_class(tables).mT

    @property
    def decider(self) -> Decider:
        return PixelDecider()

    @property
    def image_quality(self) -> DiceQuality:
        return DiceQuality(self.foreground)

    @property
    def class_groups(self) -> Mapping[str, Sequence[int]]:
        return {} if self.background is None else {"foreground": self.foreground.nonzero()[:, 0].tolist()}

    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        return drawn_pixels(output, batch, most)

    def sample_positives(self, output: Predictions, batch: Batch, most: int, classes: Tensor) -> AnswerSample:
        return drawn_pixels(output, batch, most, classes)

    def metric_types(self, scope: Scope) -> Sequence[type[Metric]]:
        if scope == "unlabelled":
            return [PixelRanking, SampledByImage]
        details = [PixelsByClass] if scope == "detailed" else []
        return [PixelMeans, PixelCalibration, PixelClasswiseCalibration, PixelRanking, Overlap, Cases, *details]

    def batch_size(self, image_shape: Sequence[int]) -> int:
        if not image_shape:  # saved maps that differ in size
            return 1
        channels, *size = image_shape
        return max(1, min(64, _BATCH_VALUES // (torch.Size(size).numel() * max(channels, len(self.classes), 16))))

    def tables(self, evidence: Evidence) -> Sequence[Table]:
        return [class_table(evidence, self.classes), case_table(evidence)]

    def galleries(self, evidence: Evidence) -> Sequence[Gallery]:
        return [*case_galleries(evidence, self.classes, self.background, self.pictured), risk_gallery(evidence)]

    def unknowns_gallery(self, evidence: Evidence) -> Gallery:
        return fooled_gallery(evidence, self.classes, self.background, self.pictured)

    def write_predictions(self, evidence: Evidence) -> None:
        if self.maps:
            write_maps(Path(self.maps).expanduser(), evidence, self.written_maps)

    def written_maps(self, output: Predictions, size: Sequence[int]) -> Maps:
        """Return the first image's maps at this size, by the folders that `task.maps` puts them in."""
        return maps_of(output, size, with_entropy=True)

    def pictured(self, output: Predictions, size: Sequence[int], mask: Tensor | None) -> tuple[Tensor | None, Maps]:
        """Return the first image's true classes, and its `prediction` and `confidence`, as a picture shows them."""
        return mask, maps_of(output, size)
