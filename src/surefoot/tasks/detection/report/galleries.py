"""A detector's pictures: its boxes on the images, and a reliability diagram for each class."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from PIL import Image

from surefoot.core.errors import InputError
from surefoot.core.exhibits import Curve, Gallery, Picture, Plot, plain_name
from surefoot.core.images import Batch
from surefoot.core.task import Evidence
from surefoot.metrics.by_image import KeptAnswers
from surefoot.tasks.annotated.files import find_file
from surefoot.tasks.detection.boxes import Objects, width_and_height
from surefoot.tasks.detection.data.annotations import objects_of
from surefoot.tasks.detection.drawing import Mark, drawn, read_picture, shape_at
from surefoot.tasks.detection.metrics.counts import BoxDetails
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.metrics.matching import HIT
from surefoot.tasks.pictures import FOOLED_TITLE, picture, to_pillow

_IMAGES, _DIAGRAMS, _SIDE, _GAP = 6, 12, 560, 8
_CROPS, _CROP_SIDE = 12, 200
_FALSE_SHOWN = 10  # More false alarms than this would hide the image.
_FEWEST_BOXES = 20  # A class with fewer boxes gets no diagram.
_HIT, _FALSE, _MISS = (0, 114, 255), (255, 40, 40), (255, 200, 0)


def box_gallery(evidence: Evidence, classes: tuple[str, ...], threshold: float) -> Gallery:
    """Draw the hits, false alarms and misses on the images with the surest false alarms and the largest misses."""
    boxes, misses = (evidence.evaluation.details[name] for name in ("boxes", "misses"))
    false_alarms = list(dict.fromkeys(boxes[boxes[:, BoxDetails.HIT] == 0, BoxDetails.IMAGE].long().tolist()))
    worst = [*false_alarms[: _IMAGES - 2], *misses[:, 1].long().tolist(), *false_alarms]
    chosen = list(dict.fromkeys([*worst, *range(min(len(evidence.images), _IMAGES))]))[:_IMAGES]
    panels = []
    for position, (batch, run) in zip(chosen, evidence.replay(chosen), strict=True):
        if (image := _image_of(evidence, position, batch)) is None:
            continue
        matched: MatchedBoxes = run().extras["boxes"]
        hits = matched.status[matched.counted(threshold)] == HIT
        missed = matched.missed(threshold)
        counts = f"hits {int(hits.sum())}, false alarms {int((~hits).sum())}, misses {int(missed.sum())}"
        panel = _drawn(image, _units(batch.targets[0], image), matched, classes, threshold)
        panels.append((panel, f"{evidence.images.ids[position]}: {counts}."))
    pictures = [_side_by_side(panels[start : start + 2]) for start in range(0, len(panels), 2)]
    explanation = (
        f"The images with the surest false alarms and the largest misses of {plain_name(evidence.method)}. "
        f"Hits are blue, misses yellow, and false alarms (the {_FALSE_SHOWN} surest) red. A label is left out where it "
        "would hide a small object."
    )
    if boxes[:, BoxDetails.SPREAD].isfinite().any():
        explanation += " A pale band spans two standard deviations, over passes or members, either side of an edge."
    return Gallery("Hits, false alarms and misses", explanation, tuple(pictures), wide=True)


def unlabelled_gallery(evidence: Evidence, classes: tuple[str, ...]) -> Gallery:
    """Show the surroundings of the surest false alarms that are probably objects without a label."""
    rows, pictures = evidence.evaluation.details["unlabelled"][:_CROPS].numpy(), []
    positions = rows[:, 1].astype(int).tolist()
    for row, position, (batch, _) in zip(rows, positions, evidence.replay(positions), strict=True):
        if (image := _image_of(evidence, position, batch)) is None:
            continue
        objects = batch.targets[0]
        scale = np.tile(np.divide(image.size, _units(objects, image)), 2)
        box = row[3:] * scale
        sides = np.minimum(max(2 * (box[2:] - box[:2]).max(), 48), image.size)
        start = ((box[:2] + box[2:] - sides) / 2).clip(0, image.size - sides)
        shown = np.maximum(1, np.rint(sides * _CROP_SIDE / sides.max()).astype(int))
        crop = image.resize(tuple(shown), box=(*start, *np.minimum(start + sides, image.size)))
        labelled = [Mark(each * scale - np.tile(start, 2), _MISS) for each in objects.table[:, :4].numpy()]
        marked = drawn(crop, sides, [Mark(box - np.tile(start, 2), _FALSE), *labelled])
        pictures.append(picture(marked, f"“{classes[int(row[2])]}” at {row[0]:.0%}\n{evidence.images.ids[position]}"))
    explanation = "The surest of them, in red. The objects that do have a label are yellow."
    return Gallery("False alarms that are probably unlabelled objects", explanation, tuple(pictures))


def _image_of(evidence: Evidence, position: int, batch: Batch) -> Image.Image | None:
    """Return the image of a batch of one. For saved boxes it is looked for beside the labels, and may not be there."""
    if batch.images is not None:
        return to_pillow(batch.images[0])
    objects = objects_of(evidence.images)[position]
    if file := find_file(evidence.images.ids[position], objects.folders):
        with suppress(InputError):
            image = read_picture(file)
            if objects.size in (image.size, (0, 0), (1, 1)):  # else it is another image of that name
                return image
    return None


def _units(objects: Objects, image: Image.Image) -> Sequence[float]:
    """Return the image's width and height in the units of its objects, which are pixels if no size is stated."""
    return image.size if 0 in objects.size else objects.size


def fooled_gallery(evidence: Evidence, classes: tuple[str, ...], threshold: float) -> Gallery:
    """Draw the boxes on the unknown images in which the detector is most confident."""
    answered, pictures = KeptAnswers.of(evidence.evaluation), []
    positions = answered.surest(_IMAGES)
    for position, (batch, run) in zip(positions, evidence.replay(positions), strict=True):
        assert batch.images is not None
        size = batch.targets[0].size if batch.targets else width_and_height(batch.images)
        matched: MatchedBoxes = run().extras["boxes"]
        panel = _drawn(to_pillow(batch.images[0]), size, matched, classes, threshold)
        surest = [
            f"“{classes[matched.labels[at]]}” at {matched.scores[at]:.1%}" for at in matched.scores.argsort()[-1:]
        ]
        passed = answered.accepted[answered.positions == position]
        caption = f"{evidence.images.ids[position]}: false alarms {len(passed)}, accepted {int(passed.sum())}"
        pictures.append(picture(panel, "\n".join([*surest, caption]), _SIDE))
    explanation = f"Those with the surest boxes of {plain_name(evidence.method)}. Up to {_FALSE_SHOWN} are drawn."
    return Gallery(FOOLED_TITLE, explanation, tuple(pictures), wide=True)


def _side_by_side(panels: list[tuple[Image.Image, str]]) -> Picture:
    canvas = Image.new("RGB", (2 * _SIDE + _GAP, max(image.height for image, _ in panels)), "white")
    for at, (image, _) in enumerate(panels):
        canvas.paste(image, (at * (_SIDE + _GAP), 0))
    return picture(canvas, " Right: ".join(caption for _, caption in panels), canvas.width)


def _drawn(
    image: Image.Image, size: Sequence[float], matched: MatchedBoxes, classes: tuple[str, ...], threshold: float
) -> Image.Image:
    scale = _SIDE / max(image.size)
    shown = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    return drawn(shown, size, list(_marks(matched, classes, threshold)))


def _marks(matched: MatchedBoxes, classes: tuple[str, ...], threshold: float) -> Iterator[Mark]:
    """Yield one image's surest false alarms, its misses and then its hits."""

    def detection(row: int, colour: tuple[int, int, int]) -> Mark:
        score = f"{matched.scores[row]:.2f}"
        band = None if matched.spread is None else 2 * matched.spread[row].nan_to_num().numpy()
        labels = f"{classes[int(matched.labels[row])]} {score}", score
        return Mark(matched.table[row, :4].numpy(), colour, labels, shape_at(matched.shapes[0], row), band)

    rows = matched.counted(threshold)
    rows = rows[matched.scores[rows].argsort(descending=True)]
    hits = matched.status[rows] == HIT
    yield from (detection(row, _FALSE) for row in rows[~hits][:_FALSE_SHOWN].tolist())
    for row in matched.missed(threshold).nonzero()[:, 0].tolist():
        name = classes[int(matched.object_labels[row])]
        yield Mark(matched.objects[row, :4].numpy(), _MISS, [name], shape_at(matched.true_shapes[0], row))
    yield from (detection(row, _HIT) for row in rows[hits].tolist())


def reliability_gallery(evidence: Evidence, classes: tuple[str, ...]) -> Gallery:
    """A reliability diagram for each of the classes with the most boxes."""
    counts, hits, scores = evidence.evaluation.details["class_bins"]
    boxes, pictures = counts.sum(1), []
    for label in boxes.argsort(descending=True, stable=True)[:_DIAGRAMS].tolist():
        if boxes[label] >= _FEWEST_BOXES:
            ece = (hits[label] - scores[label]).abs().sum() / boxes[label]
            means = (torch.stack([scores[label], hits[label]]) / counts[label]).T[counts[label] > 0]
            curve = Curve("", tuple((score, precision) for score, precision in means.tolist()))
            shares = tuple((counts[label] / boxes[label]).tolist())
            caption = f"{classes[label]}: {int(boxes[label]):,} boxes, ECE {ece:.1%}"
            pictures.append(Picture("", caption, Plot("Score", "Precision", (curve,), shares, is_reliability=True)))
    explanation = (
        f"For the commonest classes of {plain_name(evidence.method)}. Under the diagonal it is overconfident. "
        "The bars show the share of the boxes at each score."
    )
    return Gallery("Reliability by class", explanation, tuple(pictures), shareable=True)
