"""The exact shapes of one image's objects or detections, where they have more than a box: masks or oriented boxes.

Detections with shapes are matched, calibrated and guarded as boxes are. Only their overlap with an object differs.
Every kind of `Shapes` has a row for each box, and those that can be compared have `take`, `areas` and `overlap`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from hotcoco import mask as rle
from hotcoco.primitives import bbox_iou, mask_iou
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = Literal["box", "mask", "oriented"]  # what a detection is judged by
Size = tuple[int, int]  # (height, width) in pixels, as in COCO's run-length codes

_FARTHEST = 10  # that a polygon's corner may lie, in sides of its image
_GRID = 640  # masks are drawn on a square of this side where the size of their image is unknown
_ORDERS = np.array([[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]])  # the ways of joining four corners


@dataclass(frozen=True)
class UprightBoxes:
    """Plain boxes, for the code that treats all shapes alike."""

    table: Array  # (boxes, 4): x, y, width and height

    def take(self, rows: Array) -> "UprightBoxes":
        return UprightBoxes(self.table[rows])

    def overlap(self, others: "UprightBoxes", crowd: Array) -> Array:
        return bbox_iou(self.table, others.table, crowd)


@dataclass(frozen=True)
class OrientedBoxes:
    """Rotated boxes, or any quadrilaterals, in the units of their upright boxes."""

    corners: Array  # (boxes, 4, 2): x and y, in order around each box

    @classmethod
    def of(cls, corners: Any) -> "OrientedBoxes":
        """Make them from eight numbers a box, with the corners in any order."""
        joined = np.asarray(corners, dtype=np.float64).reshape(-1, 4, 2)[:, _ORDERS]
        areas = abs(_signed_areas(joined))  # sides that cross enclose less
        return cls(joined[np.arange(len(joined)), areas.argmax(1)])

    @classmethod
    def joined(cls, parts: Sequence["OrientedBoxes"]) -> "OrientedBoxes":
        return cls(np.concatenate([part.corners for part in parts]))

    def take(self, rows: Array) -> "OrientedBoxes":
        return OrientedBoxes(self.corners[rows])

    def scaled(self, width: float, height: float) -> "OrientedBoxes":
        """Convert shares of an image to its pixels."""
        return OrientedBoxes(self.corners * [width, height])

    def flipped(self, axes: tuple[int, ...]) -> "OrientedBoxes":
        return OrientedBoxes(np.where([-1 in axes, -2 in axes], 1 - self.corners, self.corners))

    @property
    def bounds(self) -> Array:
        """The (boxes, 4) corners of the upright box around each."""
        return np.concatenate([self.corners.min(1), self.corners.max(1)], axis=1)

    @cached_property
    def areas(self) -> Array:
        return abs(_signed_areas(self.corners))

    def overlap(self, others: "OrientedBoxes", crowd: Array) -> Array:
        """Return the (self, others) IoUs. With a crowd it is the share of the box that lies inside it."""
        own, other = self.bounds[:, None], others.bounds
        rows, columns = np.nonzero(((own[..., :2] < other[:, 2:]) & (other[:, :2] < own[..., 2:])).all(-1))
        shared, area = _shared_areas(self.corners[rows], others.corners[columns]), self.areas[rows]
        ious = np.zeros((len(own), len(other)))
        whole = np.where(crowd[columns], area, area + others.areas[columns] - shared)
        ious[rows, columns] = np.where(whole > 0, shared / np.maximum(whole, 1e-300), 0).clip(0, 1)
        return ious


@dataclass(frozen=True)
class Masks:
    """Instance masks at the size of their image."""

    # COCO's compressed run lengths of each mask, each followed by a space. One string is quick to hash and to store.
    counts: bytes
    size: Size

    @classmethod
    def of(cls, pixels: Iterable[Any]) -> "Masks":
        """Encode masks of (height, width) booleans."""
        codes = [rle.encode(np.asarray(mask, dtype=bool)) for mask in pixels]
        return cls(_in_one([code["counts"] for code in codes]), tuple(codes[0]["size"]) if codes else (0, 0))

    @classmethod
    def joined(cls, parts: Sequence["Masks"]) -> "Masks":
        return cls(b"".join(part.counts for part in parts), max(part.size for part in parts))

    @property
    def codes(self) -> list[dict[str, Any]]:
        """Each mask as COCO's run-length code."""
        size = list(self.size)
        return [{"size": size, "counts": counts} for counts in self.counts.split(b" ")[:-1]]

    def take(self, rows: Array) -> "Masks":
        each = self.counts.split(b" ")
        return Masks(_in_one([each[row] for row in rows.tolist()]), self.size)

    def scaled(self, width: float, height: float) -> "Masks":
        """Resample the masks, if this is another size of image."""
        return self if self.size == _size_of(width, height) else UndrawnMasks(self.codes).scaled(width, height)

    def flipped(self, axes: tuple[int, ...]) -> "Masks":
        return Masks.of(np.flip(mask, axes) for mask in self.pixels())

    def pixels(self) -> Iterator[Array]:
        """Decode each mask in turn, into (height, width) booleans."""
        return (rle.decode(code).view(bool) for code in self.codes)

    def as_json(self) -> list[dict[str, Any]]:
        return UndrawnMasks(self.codes).as_json()

    @cached_property
    def areas(self) -> Array:
        """The number of pixels in each mask. Reading it raises a ValueError if a code is damaged."""
        return rle.area(self.codes).astype(np.float64)

    def overlap(self, others: "Masks", crowd: Array) -> Array:
        """Return the (self, others) IoUs. With a crowd it is the share of the mask that lies inside it."""
        ious = self.highest_overlap(others, crowd)
        rows, columns = ious.nonzero()
        ious[rows, columns] = self.overlap_at(rows, columns, others, crowd)
        return ious

    def highest_overlap(self, others: "Masks", crowd: Array) -> Array:
        """Return a quick upper bound on `overlap`: two masks share no more than their boxes do, or than either has."""
        own, other = (rle.toBbox(each.codes).reshape(-1, 4) for each in (self, others))
        shared = bbox_iou(own, other, np.ones_like(crowd)) * (own[:, 2:3] * own[:, 3:])
        areas = self.areas[:, None]
        shared = np.minimum(shared.round(), np.minimum(areas, others.areas))
        return shared / np.maximum(np.where(crowd, areas, areas + others.areas - shared), 1)

    def overlap_at(self, rows: Array, columns: Array, others: "Masks", crowd: Array) -> Array:
        """Return `overlap(others, crowd)[rows, columns]`, without the work on any other pair."""
        own, order = self.codes, columns.argsort(kind="stable")
        codes, ends = [own[row] for row in rows[order].tolist()], np.bincount(columns).cumsum().tolist()
        ious = np.empty(len(rows))
        for (start, end), other, is_crowd in zip(pairwise([0, *ends]), others.codes, crowd.tolist(), strict=False):
            if start < end:
                ious[order[start:end]] = mask_iou(codes[start:end], [other], [is_crowd])[:, 0]
        return ious


Source = Callable[[Size], Array] | list[Any] | dict[str, Any]


@dataclass(frozen=True)
class UndrawnMasks:
    """Instance masks that are drawn once the size of their image is known, and only if they are needed by then."""

    # For each mask: COCO's polygons, its run-length code, or a function from a size to so many booleans.
    sources: Sequence[Source]
    in_shares: bool = False  # the polygons are relative to the image's size
    drops_empty: bool = False  # a detection whose mask has no pixel is no detection, as in Ultralytics

    @classmethod
    def joined(cls, parts: Sequence["UndrawnMasks"]) -> "UndrawnMasks":
        return replace(parts[0], sources=[source for part in parts for source in part.sources])

    def take(self, rows: Array) -> "UndrawnMasks":
        return replace(self, sources=[self.sources[row] for row in rows.tolist()])

    def scaled(self, width: float, height: float) -> Masks:
        """Draw the masks on an image of this size."""
        size = _size_of(width, height)
        return Masks(_in_one([self._counts(source, size) for source in self.sources]), size)

    def flipped(self, axes: tuple[int, ...]) -> "UndrawnMasks":
        return replace(self, sources=[partial(self._mirrored, source, axes) for source in self.sources])

    def as_json(self) -> list[dict[str, Any]]:
        """Return saved masks as they were given: COCO's run-length codes, or `polygons` in their own units."""
        return list(map(_as_json, self.sources))

    def _mirrored(self, source: Source, axes: tuple[int, ...], size: Size) -> Array:
        return np.flip(rle.decode({"size": list(size), "counts": self._counts(source, size)}), axes)

    def _counts(self, source: Source, size: Size) -> bytes:
        if isinstance(source, dict):
            if tuple(source["size"]) != size:
                return rle.encode(resized(rle.decode(source), size))["counts"]
            if isinstance(counts := source["counts"], str):
                return counts.encode()
            return rle.frPyObjects(source, *size)["counts"] if isinstance(counts, list) else counts
        if isinstance(source, list):
            polygons = [np.asarray(each).reshape(-1, 2) for each in source if len(each) >= 6]
            return _drawn_polygons([each * size[::-1] for each in polygons] if self.in_shares else polygons, size)
        return rle.encode(source(size))["counts"]


Shapes = OrientedBoxes | Masks | UndrawnMasks
NO_SHAPES: dict[Shape, Shapes | None] = {
    "box": None,
    "mask": UndrawnMasks([]),
    "oriented": OrientedBoxes(np.zeros((0, 4, 2))),
}


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate shapes of one kind, passing over the None of an image with no boxes. None if there are no shapes."""
    present = [part for part in parts if part is not None]
    return type(present[0]).joined(present) if present else None


def resized(pixels: Array, size: Size) -> Array:
    """Resample a (height, width) array, by taking the pixel under the centre of each new one."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(pixels.shape, size, strict=True))
    return pixels.T.take(columns, 0).take(rows, 1).T  # run-length codes go column by column


def _in_one(counts: list[bytes]) -> bytes:
    return b" ".join([*counts, b""])


def _as_json(source: Any) -> dict[str, Any]:
    if isinstance(source, list):
        return {"polygons": [np.ravel(polygon).tolist() for polygon in source]}
    counts = source["counts"]
    return {"size": list(source["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}


def _size_of(width: float, height: float) -> Size:
    """An image of 1 by 1 is one of unknown size, whose coordinates are shares."""
    return (_GRID, _GRID) if (width, height) == (1, 1) else (round(height), round(width))


def _drawn_polygons(polygons: Sequence[Array], size: Size) -> bytes:
    """Encode the union of some (corners, 2) polygons, as COCO draws them."""
    # Drawing takes time and memory for the whole outline, inside the image or not.
    if not all(abs(polygon).max() <= _FARTHEST * max(size) for polygon in polygons):
        raise ValueError("a polygon's corner lies far outside the image")
    if not polygons:
        return rle.encode(np.zeros(size, dtype=bool, order="F"))["counts"]
    codes = [rle.frPoly(polygon.ravel().tolist(), *size) for polygon in polygons]
    return (rle.merge(codes) if len(codes) > 1 else codes[0])["counts"]


def _signed_areas(corners: Array) -> Array:
    x, y = np.moveaxis(corners - corners[..., :1, :], -1, 0)
    return (x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1) / 2


def _shared_areas(first: Array, second: Array) -> Array:
    """Return the area that each pair of (pairs, corners, 2) polygons shares.

    A polygon is a signed sum of the regions under its sides. Under two sides lies the integral of the lower one's
    height, which is their mean less half their distance. The means cancel, since each polygon is closed, and that
    leaves the distances. Unlike clipping, this has no special case for sides that touch or coincide.
    """
    sides = [(each, np.roll(each, -1, 1)) for each in (first[:, :, None], second[:, :, None])]
    (start, end), (other_start, other_end) = sides[0], (each.swapaxes(1, 2) for each in sides[1])
    left = np.maximum(np.minimum(start, end)[..., 0], np.minimum(other_start, other_end)[..., 0])
    right = np.minimum(np.maximum(start, end)[..., 0], np.maximum(other_start, other_end)[..., 0])
    near, far = (_height(start, end, x) - _height(other_start, other_end, x) for x in (left, right))
    both = abs(near) + abs(far)
    mean_distance = np.where(near * far < 0, (near**2 + far**2) / np.maximum(both, 1e-300), both) / 2
    signs = np.sign((end - start)[..., 0]) * np.sign((other_end - other_start)[..., 0])
    return abs((signs * np.maximum(right - left, 0) * mean_distance).sum((1, 2))) / 2


def _height(start: Array, end: Array, x: Array) -> Array:
    """Return the y of sides at these x, or at their nearer end."""
    run, rise = np.moveaxis(end - start, -1, 0)
    return start[..., 1] + rise * ((x - start[..., 0]) / np.where(run == 0, 1, run)).clip(0, 1)
