"""The true objects in an image that was rotated or deformed.

Masks and oriented boxes are simply moved. An upright box does not say where its object lies within it. A rotated square
fills the box around its rotated corners, while a rotated disc keeps its size. What is certain is that the object stays
inside its moved box and touches all four of its sides. So a detection is compared with the nearest box that meets those
two conditions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from surefoot.core.devices import constant, to_cpu, to_device
from surefoot.core.shift import Warp
from surefoot.tasks.detection.boxes import DIFFICULT, GONE, Array, Objects, area, padded
from surefoot.tasks.detection.shapes import Masks, OrientedBoxes, resized

_LEAST_VISIBLE = 0.4  # an object with less of its box left in the frame becomes difficult
_LEAST_OF_ORIENTED = 0.7  # the same for an oriented box, which is kept whole, as when DOTA's images are cut up
_POINTS = 32  # on each side of a box, and in an outline
_SLACK = 1.0  # pixels by which resampling the image may move an object's edge
_ANGLES = np.linspace(0, 2 * np.pi, _POINTS, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def outlines_of(polygons: Sequence[Array]) -> Tensor:
    """Return `Objects.outlines` from each object's (x, y) vertices, keeping the outermost one in each direction."""
    outlines = np.full((len(polygons), _POINTS, 2), np.nan, dtype=np.float32)
    for outline, polygon in zip(outlines, polygons, strict=True):
        if len(polygon) and (np.ptp(polygon, axis=0) > 0).all():
            shares = (polygon - polygon.min(0)) / np.ptp(polygon, axis=0)
            outline[:] = shares[(shares @ _DIRECTIONS).argmax(0)]
    return torch.from_numpy(outlines)


def warped(targets: Sequence[Objects], warp: Warp) -> list[Objects]:
    """Return the objects after a warp, each with its largest possible box, cut to the frame, and its moved `sides`."""
    table, frames = padded(targets, warp.affine.device)
    near, far = (table[..., :4] / frames * 2 - 1)[:, :, None].chunk(2, -1)
    corners = constant([[0, 0], [1, 0], [1, 1], [0, 1]], table)[:, None]
    edges = corners.lerp(corners.roll(1, 0), torch.linspace(0, 1, _POINTS, device=table.device)[:, None])
    points = _moved(near.lerp(far, edges.flatten(0, 1)), warp)
    whole, sides = _box_around(points), points.unflatten(2, (4, _POINTS))
    # An outline holds only the outermost points, and under an elastic warp others may become the outermost.
    if warp.displacement is None and all(each.outlines is not None for each in targets):
        outlines = [to_device(each.outlines, table.device) for each in targets if each.outlines is not None]
        shares = pad_sequence([*outlines, table.new_zeros(1, _POINTS, 2)], batch_first=True)[:-1]
        exact = _box_around(_moved(near.lerp(far, shares), warp))
        whole = whole.where(exact.isnan(), exact)
        in_frame = ((exact >= 0) & (exact <= 1)).all(-1)
        sides = exact.unflatten(2, (2, 1, 2)).repeat(1, 1, 2, _POINTS, 1).where(in_frame[..., None, None, None], sides)
    inside = whole.clamp(0, 1)
    visible = area(inside) / area(whole).clamp(min=1e-30)
    mostly_out = visible < _LEAST_VISIBLE
    kinds = table[..., 5].maximum(mostly_out * DIFFICULT).masked_fill(visible <= 0, GONE)
    is_out = ((sides < 0) | (sides > 1)).any(-1, keepdim=True)
    sides = sides.clamp(inside[..., None, None, :2], inside[..., None, None, 2:]) * frames[..., None, None, :2]
    sides = torch.cat([sides, is_out], dim=-1).masked_fill(mostly_out[..., None, None, None], torch.nan)
    table = torch.cat([inside * frames, table[..., 4:5], kinds[..., None]], dim=-1)
    moved = [
        replace(each, table=rows[: len(each.table)], outlines=None, sides=own[: len(each.table)])
        for each, rows, own in zip(targets, table, sides, strict=True)
    ]
    if not any(each.shapes for each in targets):
        return moved
    affine, displacement = to_cpu((warp.affine, warp.displacement))
    own_warps = (
        Warp(affine[at, None], warp.size, None if displacement is None else displacement[at, None])
        for at in range(len(moved))
    )
    return list(map(_with_moved_shapes, moved, own_warps))


def _with_moved_shapes(objects: Objects, warp: Warp) -> Objects:
    """Move one image's masks or oriented boxes. Those of which too little stays in the frame become difficult."""
    shapes = objects.shapes
    if isinstance(shapes, OrientedBoxes):
        points = torch.from_numpy(shapes.corners / objects.size * 2 - 1).float()[None]
        corners = _moved(points, warp)[0].numpy() if points.numel() else shapes.corners
        shapes, frame = OrientedBoxes.of(corners), OrientedBoxes.of([0, 0, 1, 0, 1, 1, 0, 1])
        mostly_out = shapes.overlap(frame, crowd=np.ones(1, dtype=bool))[:, 0] < _LEAST_OF_ORIENTED
        shapes = shapes.scaled(*objects.size)
    else:
        assert isinstance(shapes, Masks)
        whole = shapes.areas / abs(float(warp.affine[0, :, :2].det()))
        shapes = _moved_masks(shapes, warp)
        mostly_out = shapes.areas < _LEAST_VISIBLE * whole
    kinds = objects.table[:, 5:].maximum(constant(DIFFICULT * mostly_out[:, None], objects.table))
    return replace(objects, table=torch.cat([objects.table[:, :5], kinds], dim=1), shapes=shapes)


def _moved_masks(masks: Masks, warp: Warp) -> Masks:
    """Warp the pixels' own coordinates once, and look each mask up at those."""
    if not masks.counts:
        return masks
    height, width = masks.size
    places = torch.stack(torch.meshgrid(torch.arange(1.0, height + 1), torch.arange(1.0, width + 1), indexing="ij"))
    rows, columns = (
        resized(each, (height, width)) - 1 for each in warp.sample(places[None], "nearest")[0].long().numpy()
    )
    sources, inside = (columns * height + rows).T.clip(0), rows.T >= 0  # column by column, as run-length codes go
    return Masks.of((mask.T.take(sources) & inside).T for mask in masks.pixels())


def nearest_possible(boxes: Array, largest: Array, sides: Array) -> Array:
    """For pairs of a detection and a warped object: the box nearest to the detection that the object could have.

    Args:
        boxes: (pairs, 4) corners of the detections.
        largest: (pairs, 4) corners of the largest box that each object could have.
        sides: (pairs, 4, points, 3), as in `Objects.sides`.
    """
    near, far = boxes[:, None, None, :2], boxes[:, None, None, 2:]
    points, is_out = sides[..., :2], sides[..., 2] == 1
    distances = np.maximum(np.maximum(near - points, points - far), 0).sum(-1)
    touched = np.take_along_axis(points, distances.argmin(2)[..., None, None], axis=2)[:, :, 0]
    # An object may touch a side beyond the frame. Then it crosses the frame's edge, anywhere within its box.
    to_edge = np.where(is_out, distances, np.inf).reshape(-1, 4 * _POINTS)
    crossing = points.reshape(-1, 4 * _POINTS, 2)[np.arange(len(boxes)), to_edge.argmin(1), None]
    crosses = is_out.any(2) & (to_edge.min(1, keepdims=True) < distances.min(2))
    touched = np.where(crosses[..., None], crossing, touched)
    within = boxes.clip(np.tile(largest[:, :2], 2), np.tile(largest[:, 2:], 2))
    # Unlike minimum and maximum, fmin and fmax pass over the NaN of an object that has mostly left the frame.
    possible = np.hstack([np.fmin(within[:, :2], touched.min(1)), np.fmax(within[:, 2:], touched.max(1))])
    return boxes.clip(possible - _SLACK, possible + _SLACK)


def _moved(points: Tensor, warp: Warp) -> Tensor:
    """Return where the warp takes (images, objects, points, 2) coordinates in [-1, 1], as shares of the new image."""
    source = points - warp.affine[:, None, None, :, 2]
    a, b, c, d = warp.affine[..., :2].flatten(1).T
    back = (torch.stack([d, -c, -b, a], 1) / (a * d - b * c)[:, None]).view(-1, 1, 2, 2)  # `inverse` would sync
    points = source @ back
    if warp.displacement is not None:
        field = warp.displacement.permute(0, 3, 1, 2)
        for _ in range(8):  # a warp says where a pixel comes from; where one goes is a fixed point of this
            moved = functional.grid_sample(field, points, padding_mode="border", align_corners=False)
            points = (source - moved.permute(0, 2, 3, 1)) @ back
    return (points + 1) / 2


def _box_around(points: Tensor) -> Tensor:
    return torch.cat(points.aminmax(dim=2), dim=-1)
