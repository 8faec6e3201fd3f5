"""A detector's pictures: its boxes on the images, and a reliability diagram for each class."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from surefoot.core.exhibits import Curve, Gallery, Picture, Plot, plain_name
from surefoot.core.task import Evidence
from surefoot.metrics.by_image import KeptAnswers
from surefoot.tasks.detection.boxes import width_and_height
from surefoot.tasks.detection.metrics.counts import BoxDetails
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.metrics.matching import HIT
from surefoot.tasks.pictures import FOOLED_TITLE, picture, to_pillow

_IMAGES, _DIAGRAMS, _SIDE, _GAP = 6, 12, 560, 8
_FALSE_SHOWN = 10  # More false alarms than this would hide the image.
_FEWEST_BOXES = 20  # A class with fewer boxes gets no diagram.
_HIT, _FALSE, _MISS = (0, 114, 255), (255, 40, 40), (255, 200, 0)


def box_gallery(evidence: Evidence, classes: tuple[str, ...], threshold: float) -> Gallery:
    """Draw the hits, false alarms and misses on the images with the most confident false alarms."""
    boxes = evidence.evaluation.details["boxes"]
    false_alarms = boxes[boxes[:, BoxDetails.HIT] == 0]
    worst = [*false_alarms[:, BoxDetails.IMAGE].long().tolist(), *range(min(len(evidence.images), _IMAGES))]
    chosen = [] if evidence.images.images is None else list(dict.fromkeys(worst))[:_IMAGES]
    panels = []
    for position, (batch, run) in zip(chosen, evidence.replay(chosen), strict=True):
        assert batch.images is not None
        matched: MatchedBoxes = run().extras["boxes"]
        hits = matched.status[matched.counted(threshold)] == HIT
        missed = matched.missed(threshold)
        counts = f"hits {int(hits.sum())}, false alarms {int((~hits).sum())}, misses {int(missed.sum())}"
        drawn = _drawn(batch.images[0], batch.targets[0].size, matched, classes, threshold)
        panels.append((drawn, f"{evidence.images.ids[position]}: {counts}."))
    pictures = [_side_by_side(panels[start : start + 2]) for start in range(0, len(panels), 2)]
    explanation = (
        f"The images with the surest false alarms of {plain_name(evidence.method)}. "
        f"Hits are blue, misses yellow, and false alarms (the {_FALSE_SHOWN} surest) red. "
        "Where passes or members disagree, a pale band spans two standard deviations either side of an edge."
    )
    return Gallery("Hits, false alarms and misses", explanation, tuple(pictures), wide=True)


def fooled_gallery(evidence: Evidence, classes: tuple[str, ...], threshold: float) -> Gallery:
    """Draw the boxes on the unknown images in which the detector is most confident."""
    answered, pictures = KeptAnswers.of(evidence.evaluation), []
    positions = answered.surest(_IMAGES)
    for position, (batch, run) in zip(positions, evidence.replay(positions), strict=True):
        assert batch.images is not None
        size = batch.targets[0].size if batch.targets else width_and_height(batch.images)
        matched: MatchedBoxes = run().extras["boxes"]
        drawn = _drawn(batch.images[0], size, matched, classes, threshold)
        surest = [
            f"“{classes[matched.labels[at]]}” at {matched.scores[at]:.1%}" for at in matched.scores.argsort()[-1:]
        ]
        passed = answered.accepted[answered.positions == position]
        caption = f"{evidence.images.ids[position]}: false alarms {len(passed)}, accepted {int(passed.sum())}"
        pictures.append(picture(drawn, "\n".join([*surest, caption]), _SIDE))
    explanation = f"Those with the surest boxes of {plain_name(evidence.method)}. Up to {_FALSE_SHOWN} are drawn."
    return Gallery(FOOLED_TITLE, explanation, tuple(pictures), wide=True)


def _side_by_side(panels: list[tuple[Image.Image, str]]) -> Picture:
    canvas = Image.new("RGB", (2 * _SIDE + _GAP, max(image.height for image, _ in panels)), "white")
    for at, (image, _) in enumerate(panels):
        canvas.paste(image, (at * (_SIDE + _GAP), 0))
    return picture(canvas, " Right: ".join(caption for _, caption in panels), canvas.width)


def _drawn(
    pixels: Tensor, size: Sequence[float], matched: MatchedBoxes, classes: tuple[str, ...], threshold: float
) -> Image.Image:
    scale = _SIDE / max(size)
    image = to_pillow(pixels).resize((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))
    pen = ImageDraw.Draw(image, "RGBA")

    def outline(corners: Tensor, colour: tuple[int, int, int], words: str) -> None:
        pen.rectangle(corners.tolist(), outline=colour, width=2)
        at = max(0.0, float(corners[0])) + 2, max(0.0, float(corners[1])) + 1
        pen.rectangle(pen.textbbox(at, words, font_size=13), fill=(0, 0, 0, 170))
        pen.text(at, words, fill="white", font_size=13)

    for row in matched.objects[matched.missed(threshold)]:
        outline(row[:4] * scale, _MISS, classes[int(row[4])])
    rows = matched.counted(threshold)
    rows = rows[matched.scores[rows].argsort(descending=True)]
    hits = matched.status[rows] == HIT
    for index in rows[hits | ((~hits).cumsum(0) <= _FALSE_SHOWN)].flip(0).tolist():
        corners = matched.table[index, :4] * scale
        colour = _HIT if matched.status[index] == HIT else _FALSE
        if matched.spread is not None:
            for edge, reach in enumerate((2 * scale * matched.spread[index].nan_to_num()).tolist()):
                band = corners.tolist()
                band[edge % 2], band[edge % 2 + 2] = band[edge] - reach, band[edge] + reach
                pen.rectangle(band, fill=(*colour, 70))
        outline(corners, colour, f"{classes[int(matched.labels[index])]} {matched.scores[index]:.2f}")
    return image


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
