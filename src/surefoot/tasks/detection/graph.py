"""A detector's part of an exported guard: NMS in tensors of fixed shapes, and the check of the graph's boxes.

In the graph every image has the same number of rows. Those that hold no box have a raw score of -1.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import Batch
from surefoot.core.odds import pair_of_logits
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import Predictions
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.models.heads import FinishedBoxes
from surefoot.tasks.detection.models.instances import Corners, FinishedInstances
from surefoot.tasks.detection.models.merging import Merger, Shortlist

USE_JSON = "Export its calibration and thresholds instead: --json FILE."
_DOMAIN = "surefoot.boxes"
# ONNX's NMS lists the boxes that it keeps, which torch cannot trace. This marks them with 1 among the scores instead.
KEEP = f"""
<domain: "{_DOMAIN}", opset_import: ["": OPSET]>
Keep (corners, scores, most, overlap, floor) => (marks) {{
    chosen = NonMaxSuppression(corners, scores, most, overlap, floor)
    count = Shape<end = 1>(chosen)
    ones = ConstantOfShape<value = float[1] {{1}}>(count)
    shape = Shape(scores)
    zeros = ConstantOfShape(shape)
    marks = ScatterND(zeros, chosen, ones)
}}
"""

# Of a probability, and of a corner in sides of the image. Resizing inside the graph rounds a few pixels the other way,
# which moves a DETR's scores by about 0.01.
_TOLERANCE = 0.02
_IMAGE_TOLERANCE = 0.1
_BORDERLINE = 0.05  # the share of boxes that rounding may tip across a threshold or NMS, beyond one an image


def fixed_rows(merger: Merger, passes: Iterable[Raw]) -> Predictions:
    """Merge the passes as `Detection.merge` does, in operations that can be exported.

    The extras are each row's `raw` score, its `corners` in shares of the image and its place among the `images`, and
    the `image_count`.
    """
    chunk, *others = merger.shortlists(passes)
    if others or isinstance(chunk, list):
        raise InputError(
            "The guard merges its passes by clustering their boxes, which an ONNX graph cannot do. Repeat the run with "
            "--set guard.method=vanilla+platt, or for an ensemble with --set task.merge=heads."
        )
    shapes = chunk.shapes if isinstance(chunk, FinishedInstances | Shortlist) else None
    if shapes is not None:
        kind = "oriented boxes" if isinstance(shapes, Corners) else "instance masks"
        raise InputError(f"The guard answers with {kind}, and an exported graph gives only upright boxes. {USE_JSON}")
    logits = None
    if isinstance(chunk, FinishedBoxes):
        corners, labels, scores = chunk.corners[0], chunk.labels[0].long(), chunk.scores[0]
    else:
        corners, labels, scores, logits = _selected(merger, chunk)
    classes = torch.tensor(merger.numbers)[labels.clamp(0, len(merger.numbers) - 1)]
    raw = scores.where((scores >= merger.options.floor) & (classes >= 0), -1)
    images = torch.arange(raw.shape[0])[:, None].expand_as(raw)
    extras = {"raw": raw.flatten(), "corners": corners.flatten(0, 1), "images": images.flatten()}
    return Predictions(
        pair_of_logits(raw.flatten().double().logit(1e-7).float()),
        classes.clamp(min=0).flatten(),
        extras=extras | {"image_count": raw.shape[0]},
        member_logits=None if logits is None else logits.flatten(0, 1)[:, None],
    )


def _selected(merger: Merger, shortlist: Shortlist) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the corners, labels, scores and logits of each image's best boxes, after any NMS."""
    options, count = merger.options, len(merger.numbers)
    scores, cells = shortlist.scores[0], shortlist.cells[0]

    def of_cells(values: Tensor) -> Tensor:
        return values[0].gather(1, (cells // count)[..., None].expand(-1, -1, values.shape[-1]))

    if shortlist.selection.suppressed and torch.compiler.is_exporting():  # before that, only the shapes matter
        by_label = scores[:, None].where((cells % count)[:, None] == torch.arange(count)[:, None], -1)
        limits = [torch.tensor([each]) for each in (options.most_boxes, options.nms or 0.5, options.floor)]
        given = [of_cells(shortlist.corners), by_label, *limits]
        marks = torch.onnx.ops.symbolic(f"{_DOMAIN}::Keep", given, dtype=torch.float32, shape=by_label.shape, version=1)
        scores = scores.where(marks.sum(1) > 0, -1)
    scores, best = scores.topk(min(options.most_boxes, scores.shape[1]))
    cells = cells.gather(1, best)
    corners, logits = of_cells(shortlist.corners), of_cells(shortlist.logits)[..., merger.labels]
    return corners.clamp(0, 1) if shortlist.selection.clipped else corners, cells % count, scores, logits


def by_image(columns: Mapping[str, Tensor], images: int) -> dict[str, Tensor]:
    """Turn columns of rows into (images, rows, ...), with each image's `shown` boxes first, the surest leading."""
    tables = {name: each.reshape(images, -1, *each.shape[1:]) for name, each in columns.items()}
    key = tables["confidence"].where(tables["shown"], tables["score"] - 2)
    order = key.topk(key.shape[1]).indices
    return {
        name: each.gather(1, order if each.dim() == 2 else order[..., None].expand_as(each))
        for name, each in tables.items()
    }


def difference(found: Mapping[str, Tensor], answers: Any, every: MatchedBoxes, batch: Batch) -> str:
    """Name an output in which a graph differs from the guard, or return "".

    Args:
        found: The graph's outputs for a batch.
        answers: The guard's answers to it.
        every: All its boxes. A made-up image seldom has one that is shown, so the best is compared however weak.
        batch: The images.
    """
    assert batch.images is not None
    best = torch.zeros(len(batch)).scatter_reduce(0, every.images, every.scores.float(), "amax")
    if not torch.allclose(found["score"].amax(1).clamp(min=0), best, 5 * _TOLERANCE, 1e-3):
        return "score"
    for image, shown in enumerate(found["shown"]):
        count = int(shown.sum())
        same = torch.ones(count, len(answers.label[image]), dtype=torch.bool)
        for name in (name for name, each in found.items() if each.dim() > 1 and name != "shown"):
            ours, theirs = found[name][image][shown].double()[:, None], getattr(answers, name)[image].double()
            gaps = (ours - theirs).abs().where(ours != theirs, 0)  # a margin may be infinite
            same &= (gaps.amax(-1) / max(batch.images.shape[2:]) if gaps.dim() == 3 else gaps) <= _TOLERANCE
            if (tipped := max((~same.any(1)).sum(), (~same.any(0)).sum())) > 1 + _BORDERLINE * count:
                return name
        if not tipped and (name := _image_difference(found, answers, image)):
            return name
    return ""


def _image_difference(found: Mapping[str, Tensor], answers: Any, image: int) -> str:
    """Compare the decision on a whole image. Its confidence moves a little with each weak box that rounding tips."""
    gaps = {
        name: abs(float(each[image]) - float(getattr(answers, name)[image]))
        for name, each in found.items()
        if each.dim() == 1
    }
    if (gap := gaps.pop("image_confidence", 0)) > _IMAGE_TOLERANCE:
        return "image_confidence"
    return next((name for name, each in gaps.items() if each > _TOLERANCE and gap < 1e-5), "")
