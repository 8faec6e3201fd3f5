"""Draws boxes, oriented boxes and masks on an image, with labels that hide neither small objects nor each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surefoot.core.images import Preprocess
from surefoot.data.decode import as_floats, prepare, read_image
from surefoot.tasks.detection.boxes import Array, overlap
from surefoot.tasks.detection.shapes import Masks, OrientedBoxes, Shapes, resized
from surefoot.tasks.pictures import to_pillow

Colour = tuple[int, int, int]

_SMALL = 8  # an object is small if its box has at most so many times the area of a label
_GAP = 2  # pixels between a box and its label
_FILL, _BAND = 0.3, 70  # the opacity of a mask, and that out of 255 of the band around an uncertain edge


@dataclass(frozen=True)
class Mark:
    """One thing to draw. Its coordinates are those of the annotated image."""

    corners: Array
    colour: Colour
    labels: Sequence[str] = ()  # the first one for which there is room is written
    shape: Shapes | None = None  # its mask or oriented box, as a single row
    band: Array | None = None  # how far a pale band reaches to either side of each edge


def read_picture(file: Path) -> Image.Image:
    """Read an image file as a detector is shown it: upright, and in RGB."""
    return to_pillow(as_floats(prepare(read_image(file, str(file)), Preprocess(channels=3))))


def shape_at(shapes: Shapes | None, row: int) -> Shapes | None:
    return shapes and shapes.take(np.array([row]))


def drawn(image: Image.Image, size: Sequence[float] | Array, marks: Sequence[Mark]) -> Image.Image:
    """Return a copy of an image with these marks, of which the first lie on top and get their labels first.

    Args:
        image: An RGB image of any size.
        size: Its (width, height) in the units of the marks.
        marks: What to draw.
    """
    scale, width = np.divide(image.size, size), max(1, round(max(image.size) / 400))
    pixels = np.array(image)
    for mark in reversed(marks):
        if isinstance(mark.shape, Masks):
            _paint(pixels, mark.shape, mark.colour, width)
    image = Image.fromarray(pixels)
    pen, boxes = (
        ImageDraw.Draw(image, "RGBA"),
        np.reshape([mark.corners for mark in marks], (-1, 4)) * np.tile(scale, 2),
    )
    for mark, box in zip(reversed(marks), boxes[::-1].tolist(), strict=True):
        for edge, reach in enumerate(() if mark.band is None else mark.band * np.tile(scale, 2)):
            band = box.copy()
            band[edge % 2], band[edge % 2 + 2] = box[edge] - reach, box[edge] + reach
            pen.rectangle(band, fill=(*mark.colour, _BAND))
        if isinstance(mark.shape, OrientedBoxes):
            points = (mark.shape.corners[0] * scale)[[0, 1, 2, 3, 0]]
            pen.line(points.ravel().tolist(), fill=mark.colour, width=width + 1, joint="curve")
        elif not (isinstance(mark.shape, Masks) and mark.shape.areas[0]):
            # The line lies outside the box, so that it leaves a tiny object in view.
            pen.rectangle(np.add(box, np.repeat([-width, width], 2)).tolist(), outline=mark.colour, width=width + 1)
    font = ImageFont.load_default(max(11, round(max(image.size) / 50)))
    for mark, words, place in placed_labels(marks, boxes, image.size, font):
        pen.rectangle((place - [0, 0, 1, 1]).tolist(), fill=(*mark.colour, 215))
        is_light = np.dot(mark.colour, (0.3, 0.59, 0.11)) > 140
        pen.text(tuple((place[:2] + place[2:]) / 2), words, "black" if is_light else "white", font, anchor="mm")
    return image


def placed_labels(
    marks: Sequence[Mark], boxes: Array, size: tuple[int, int], font: ImageFont.ImageFont | ImageFont.FreeTypeFont
) -> Iterator[tuple[Mark, str, Array]]:
    """Yield each label that has room beside its box, with its corners. It may cover a little of a large object only."""
    taken, areas = np.zeros((0, 4)), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    height = font.getbbox("Ag")[3] + _GAP
    for mark, box in zip(marks, boxes, strict=True):
        for words in mark.labels:
            width = font.getlength(words) + 2 * _GAP
            places = _places_around(box, width, height, size)
            obstacles = np.concatenate([taken, boxes[areas <= _SMALL * width * height] + [-1, -1, 1, 1]])
            free = places[~overlap(places[:, None], obstacles).any(1)]
            if len(free):
                taken = np.vstack([taken, free[0]])
                yield mark, words, free[0]
                break


def _places_around(box: Array, width: float, height: float, size: tuple[int, int]) -> Array:
    """Return the corners of the places for a label that touch a box and lie in the image, the usual one first."""
    left, top, right, bottom = np.clip(box, 0, size * 2)
    lefts = np.clip([left, right - width], 0, max(0, size[0] - width))
    starts = [(x, y) for y in (top - height - _GAP, bottom + _GAP, top, bottom - height) for x in lefts]
    starts += [(x, y) for x in (right + _GAP, left - width - _GAP) for y in (top, bottom - height)]
    places = np.hstack([starts, np.add(starts, (width, height))])
    return places[((places[:, :2] >= 0) & (places[:, 2:] <= size)).all(1)]


def _paint(pixels: Array, mask: Masks, colour: Colour, width: int) -> None:
    """Tint the pixels of a mask, and draw its edge in full colour."""
    inside = resized(next(mask.pixels()), pixels.shape[:2])
    rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
    if not len(rows):
        return
    window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    core = inside = inside[window]
    for _ in range(width):
        core = np.pad(core, 1)
        core = core[1:-1, 1:-1] & core[:-2, 1:-1] & core[2:, 1:-1] & core[1:-1, :-2] & core[1:-1, 2:]
    opacity = np.where(core, _FILL, inside)[..., None]
    pixels[window] = pixels[window] * (1 - opacity) + np.multiply(colour, opacity)
