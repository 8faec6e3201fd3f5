"""A detector that reads each shape off the pixels is not said to break when the image is rotated or deformed."""

import numpy as np
import pytest
from detection.scenes import truth_of, written
from PIL import Image, ImageDraw
from scipy import ndimage

import surefoot

WIDTH, HEIGHT, IMAGES = 160, 120, 16
ANGLES = np.linspace(0, 2 * np.pi, 40, endpoint=False)
SHAPES = {
    "disc": np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) / 2 + 0.5,
    "square": np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    "triangle": np.array([[0, 0], [1, 0], [0, 1]]),
    "diagonal bar": np.array([[0, 0], [0.2, 0], [1, 0.8], [1, 1], [0.8, 1], [0, 0.2]]),
}


def drawn(folder, shape, outlines=False):
    """Each image has one shape near its middle, and one that its border may cut."""
    random, objects, polygons = np.random.default_rng(0), [], []
    for number in range(IMAGES):
        image = Image.new("RGB", (WIDTH, HEIGHT))
        for corner in (random.integers((65, 35), (85, 55)), random.integers((-10, -10), (20, HEIGHT - 20))):
            polygon, alone = SHAPES[shape] * random.integers(26, 38, 2) + corner, Image.new("L", image.size)
            for canvas in (image, alone):
                ImageDraw.Draw(canvas).polygon(polygon.flatten().tolist(), fill="white")
            left, top, right, bottom = alone.getbbox()
            objects.append((number, 1, [left, top, right - left, bottom - top]))
            polygons.append([polygon.flatten().tolist()] if corner.min() > 0 else [])
        image.save(folder / f"{number}.png")
    truth = truth_of(objects, IMAGES, size=(WIDTH, HEIGHT))
    for entry, polygon in zip(truth["annotations"], polygons, strict=True):
        entry["segmentation"] = polygon if outlines else []
    return written(folder / "truth.json", truth)


def oracle(change=(0, 0, 0, 0)):
    def detect(images):
        found = []
        for image in images.numpy():
            parts = ndimage.find_objects(ndimage.label(image.mean(0) > 0.5, np.ones((3, 3)))[0])
            boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in parts]).reshape(-1, 4) + change
            boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
            found.append((boxes, [0.99] * len(boxes), [0] * len(boxes)))
        return found

    return detect


def audit(detector, data, **options):
    return surefoot.audit(detector, data, classes=["a"], methods="vanilla", progress=False, **options)


@pytest.mark.parametrize("outlines", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_perfect_detector_stays_perfect(tmp_path, shape, outlines):
    results = audit(oracle(), drawn(tmp_path, shape, outlines), shifts="rotation,elastic")
    assert results["map"] == pytest.approx(1)
    for sweep in results.findings.sweeps:
        for strength in sweep.strengths:
            assert results.estimate("map", shift=sweep.shift, strength=strength).value > 0.95
    assert any("generous" in note for note in results.findings.notes)


def test_a_detectors_default_shifts_move_no_pixels(tmp_path):
    results = audit(oracle(), drawn(tmp_path, "disc"))
    assert [sweep.shift for sweep in results.findings.sweeps] == ["noise", "blur"]
    assert not any("generous" in note for note in results.findings.notes)


@pytest.mark.parametrize("change", [(16, 16, 16, 16), (11, 11, -11, -11)])
def test_boxes_that_are_misplaced_or_too_small_stay_false(tmp_path, change):
    results = audit(oracle(change), drawn(tmp_path, "disc"), shifts="rotation=30")
    assert results.estimate("map50", shift="rotation", strength=30).value < 0.1


def test_outlines_tell_a_loose_box_from_a_right_one(tmp_path):
    loose = [
        audit(oracle((-4, -4, 4, 4)), drawn(tmp_path, "disc", outlines), shifts="rotation=45")
        for outlines in (False, True)
    ]
    without, exact = (each.estimate("map75", shift="rotation", strength=45).value for each in loose)
    assert without > 0.8 and exact < 0.2
