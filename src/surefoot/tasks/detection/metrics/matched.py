"""Holds a batch's boxes with their matches, which are found once and shared by all calibrators of a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.detection.boxes import CROWD, DIFFICULT, GONE, ORDINARY, Array, Found, Objects, area
from surefoot.tasks.detection.metrics.errors import Errors, errors_of
from surefoot.tasks.detection.metrics.matching import (
    FALSE,
    HIT,
    IGNORED,
    NEAR,
    Matches,
    Pairs,
    match,
    near_pairs,
    stacked,
)
from surefoot.tasks.detection.shapes import Masks, OrientedBoxes, Shapes, UprightBoxes

SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}  # COCO's ranges of area, in pixels


@dataclass(frozen=True)
class MatchedBoxes:
    """A batch's boxes, one a row. Corners and their standard deviations are in pixels of the annotated image."""

    images: Tensor  # the position of each box's image in the batch
    table: Tensor  # corners, class and raw score
    spread: Tensor | None  # the standard deviation of each corner over the passes
    probs: Tensor | None
    logits: Tensor | None
    matches: Matches
    object_images: Tensor
    objects: Tensor
    cap: int  # the most boxes of one class in one image that COCO's AP counts
    shapes: Sequence[Shapes | None]  # the masks or oriented boxes of each image's detections
    true_shapes: Sequence[Shapes | None]  # those of its objects; empty if the images are unlabelled
    shape_pairs: Pairs | None  # the `near_pairs` of those shapes. The IoU is NaN for masks that cannot match.
    box_matches: Matches | None  # those of the boxes around masks. `matches` are then the masks' own.
    stated_areas: Array  # of each object: `Objects.areas`, or 0
    in_pixels: bool  # whether the size of every image is known

    @classmethod
    def of(
        cls,
        found: Sequence[Found],
        targets: Sequence[Objects],
        truth: tuple[Tensor, Array] | None,
        cap: int,
        sides: Tensor | None = None,
    ) -> "MatchedBoxes":
        """Match detections to objects.

        Args:
            found: Each image's detections.
            targets: Each image's objects, or nothing if the images are unlabelled.
            truth: The `stacked` targets, on the CPU.
            cap: See the attribute.
            sides: The `Objects.sides` of the targets, joined and on the CPU, if they were warped.
        """
        boxes, images = stacked(found)
        objects, object_images = truth or (boxes[:0], images[:0])
        present = (objects[:, 5] != GONE).numpy()
        shapes, true_shapes = [each.shapes for each in found], [each.shapes for each in targets]
        if not present.all():
            kept = _by_image(present, object_images, len(targets))
            true_shapes = [each and each.take(own.nonzero()[0]) for each, own in zip(true_shapes, kept, strict=True)]
        areas = np.array([own for each in targets for own in each.areas or [0] * each.table.shape[0]])[present]
        objects, object_images = objects[present].double(), object_images[present]
        tables = boxes.numpy(), images, objects.numpy(), object_images
        near = _near_pairs(shapes, true_shapes, *tables[1:]) if any(true_shapes) else None
        are_masks = any(isinstance(each, Masks) for each in true_shapes)
        if near and are_masks:
            may_match = (near.iou >= 0.5) & (tables[0][near.box, 4] == tables[2][near.object, 4])
            near.iou[may_match] = _mask_ious(near.take(may_match), shapes, true_shapes, *tables[1:])
            near.iou[~may_match] = np.nan
        moved = None if sides is None else sides[present].numpy()
        return cls(
            torch.from_numpy(images),
            boxes,
            _joined([each.spread for each in found]),
            _joined([each.probs for each in found]),
            _joined([each.logits for each in found]),
            match(*tables, moved, near),
            torch.from_numpy(object_images),
            objects,
            cap,
            shapes,
            true_shapes,
            near,
            match(*tables, moved) if are_masks else None,
            areas,
            in_pixels=all(each.size != (1, 1) for each in targets),
        )

    @cached_property
    def near(self) -> Pairs:
        """The pairs of a detection and an object of any class that overlap at all closely."""
        images, objects, owners = self.images.numpy(), self.objects.numpy(), self.object_images.numpy()
        if (pairs := self.shape_pairs) is not None:
            ious, left = pairs.iou.copy(), np.isnan(pairs.iou)
            ious[left] = _mask_ious(pairs.take(left), self.shapes, self.true_shapes, images, objects, owners)
            return pairs._replace(iou=ious).take(ious >= NEAR)
        found, truth = (
            list(map(UprightBoxes, _by_image(_with_sizes(table), rows, len(self.shapes))))
            for table, rows in ((self.table.numpy(), images), (objects, owners))
        )
        return _near_pairs(found, truth, images, objects, owners)

    @cached_property
    def errors(self) -> Errors:
        return errors_of(self.table.numpy(), self.objects.numpy(), self.matches, self.near, self.cap)

    @cached_property
    def areas(self) -> Array:
        """The area of each detection, in pixels. It is NaN if the images' sizes are unknown."""
        return self._areas(self.table, self.shapes)

    @cached_property
    def object_sizes(self) -> Array:
        """(sizes, objects) booleans: whether each object is of each of `SIZES`."""
        return _sizes(np.where(self.stated_areas > 0, self.stated_areas, self._areas(self.objects, self.true_shapes)))

    @cached_property
    def statuses_by_size(self) -> Tensor:
        """(sizes, IoU thresholds, boxes): COCO's statuses where objects and false alarms of other sizes are ignored."""
        kinds = self.objects[:, 5].numpy().astype(int)
        statuses = np.stack(
            [self.matches.coco_among(np.maximum(kinds, DIFFICULT * ~each)) for each in self.object_sizes]
        )
        statuses += ((statuses == FALSE) & ~_sizes(self.areas)[:, None]) * np.int8(IGNORED - FALSE)
        statuses[..., self.matches.place >= self.cap] = IGNORED
        return torch.from_numpy(statuses)

    def _areas(self, table: Tensor, shapes: Sequence[Shapes | None]) -> Array:
        own = [each.areas for each in shapes if isinstance(each, Masks | OrientedBoxes)]
        return (np.concatenate(own) if own else area(table.numpy())) * (1 if self.in_pixels else np.nan)

    def of_images(self, places: Tensor) -> "MatchedBoxes":
        """Keep the boxes and objects of the images at these ascending places, as if they were a batch of their own."""
        rows, objects = (torch.isin(each, places) for each in (self.images, self.object_images))
        kept, chosen = (rows.numpy(), objects.numpy()), places.tolist()
        spread, probs, logits = (
            None if each is None else each[rows] for each in (self.spread, self.probs, self.logits)
        )
        return replace(
            self,
            images=torch.searchsorted(places, self.images[rows]),
            table=self.table[rows],
            spread=spread,
            probs=probs,
            logits=logits,
            matches=self.matches.among(*kept),
            object_images=torch.searchsorted(places, self.object_images[objects]),
            objects=self.objects[objects],
            shapes=[self.shapes[at] for at in chosen],
            true_shapes=self.true_shapes and [self.true_shapes[at] for at in chosen],
            shape_pairs=self.shape_pairs and self.shape_pairs.among(*kept),
            box_matches=self.box_matches and self.box_matches.among(*kept),
            stated_areas=self.stated_areas[kept[1]],
        )

    @cached_property
    def labels(self) -> Tensor:
        return self.table[:, 4].long()

    @cached_property
    def object_labels(self) -> Tensor:
        return self.objects[:, 4].long()

    @cached_property
    def scores(self) -> Tensor:
        return self.table[:, 5].contiguous()

    @property
    def status(self) -> Tensor:
        """Whether each box is a hit, false or ignored, at IoU 0.5."""
        return torch.from_numpy(self.matches.coco[0])

    @property
    def iou(self) -> Tensor:
        return torch.from_numpy(self.matches.iou)

    def counted(self, threshold: float) -> Tensor:
        """Return the rows whose score is at least the threshold, and that are not ignored."""
        return (self.at_least(threshold) & (self.status != IGNORED)).nonzero()[:, 0]

    def at_least(self, threshold: float) -> Tensor:
        return self.scores >= with_slack(threshold)

    @cached_property
    def for_ap(self) -> dict[str, Tensor]:
        """The columns that exact AP keeps until the end of the set. One copy serves all the calibrators.

        `statuses` is (boxes, IoU thresholds): first by COCO's rules, which ignore boxes over the cap, then by VOC's.
        """
        return self._for_ap(self.matches)

    @cached_property
    def for_box_ap(self) -> dict[str, Tensor]:
        """The same for the boxes around masks. It is empty for any other shape."""
        return self._for_ap(self.box_matches) if self.box_matches else {}

    def _for_ap(self, matches: Matches) -> dict[str, Tensor]:
        coco = np.where(matches.place < self.cap, matches.coco, np.int8(IGNORED))
        statuses = torch.from_numpy(np.ascontiguousarray(np.concatenate([coco, matches.voc]).T))
        return {"score": self.scores, "label": self.labels.int(), "statuses": statuses}

    @cached_property
    def for_thresholds(self) -> dict[str, Tensor]:
        """The further columns that are kept for choosing score thresholds."""
        return {"status": self.status.clone(), "iou": self.iou}

    @cached_property
    def needed_margins(self) -> Tensor:
        """For each hit, the least margin at which it holds its object's box, as a share of its sides. Else NaN."""
        partners = torch.from_numpy(self.matches.partner)
        boxes, objects = self.table[partners >= 0, :4], self.objects[partners[partners >= 0], :4]
        beyond = torch.maximum(boxes[:, :2] - objects[:, :2], objects[:, 2:] - boxes[:, 2:]).clamp(min=0)
        margins = torch.full((len(partners),), torch.nan)
        margins[partners >= 0] = (beyond / (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-9)).amax(1).float()
        return margins

    def missed(self, threshold: float) -> Tensor:
        """Mark the ordinary objects that no counted box found."""
        missed, partners = self.objects[:, 5] == ORDINARY, self.matches.partner
        missed[partners[(partners >= 0) & self.at_least(threshold).numpy()]] = False
        return missed

    def described(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Tabulate some boxes for the report.

        The columns are the score, image, class, whether it is a hit, IoU, four corners, their four standard deviations,
        the likeliest other class with its probability, and the type of its error.
        """
        unknown = self.table.new_full((len(rows), 4), torch.nan)
        rival = unknown[:, :2]
        if self.probs is not None and self.probs.shape[1] > 1:
            rival = torch.column_stack(self.probs[rows].scatter(1, self.labels[rows, None], -1).max(1)[::-1])
        known = [self.scores[rows], positions[self.images[rows]], self.labels[rows], self.status[rows] == HIT]
        spread = unknown if self.spread is None else self.spread[rows]
        error = torch.from_numpy(self.errors.types)[rows]
        return torch.column_stack([*known, self.iou[rows], self.table[rows, :4], spread, rival, error])


def with_slack(threshold: float) -> float:
    """Lower a threshold slightly, so that an equal score still meets it after being rounded to float32."""
    return threshold * (1 - 1e-7)


def _near_pairs(found: Sequence[Any], truth: Sequence[Any], images: Array, objects: Array, owners: Array) -> Pairs:
    crowds = _by_image(objects[:, 5] == CROWD, owners, len(found))
    return near_pairs(found, truth, np.bincount(images, minlength=len(found)), crowds)


def _mask_ious(
    pairs: Pairs, found: Sequence[Any], truth: Sequence[Any], images: Array, objects: Array, owners: Array
) -> Array:
    """Measure the IoUs of some `near_pairs` of masks."""
    count, of_pairs = len(found), images[pairs.box]
    rows = _by_image(pairs.box - images.searchsorted(of_pairs), of_pairs, count)
    columns = _by_image(pairs.object - owners.searchsorted(of_pairs), of_pairs, count)
    crowds = _by_image(objects[:, 5] == CROWD, owners, count)
    ious = [found[at].overlap_at(rows[at], columns[at], truth[at], crowds[at]) for at in np.unique(of_pairs).tolist()]
    return np.concatenate([np.zeros(0), *ious])


def _by_image(rows: Array, images: Array, count: int) -> list[Array]:
    """Split rows, which are in the order of their images, among so many images."""
    ends = np.bincount(images, minlength=count).cumsum().tolist()
    return [rows[start:end] for start, end in pairwise([0, *ends])]


def _sizes(areas: Array) -> Array:
    return np.stack([(areas >= least) & (areas <= most) for least, most in SIZES.values()])


def _with_sizes(table: Array) -> Array:
    return np.hstack([table[:, :2], table[:, 2:4] - table[:, :2]])


def _joined(columns: Sequence[Tensor | None]) -> Tensor | None:
    present = [column for column in columns if column is not None]
    return torch.cat(present) if present else None
