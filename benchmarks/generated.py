"""Shared by the benchmarks: labelled images for each task, as files."""

import json

import numpy as np
from PIL import Image

CLASSES, BOXES = 100, 100
SEGMENTED = 5  # classes


def save(path, pixels, side):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize((side, side), Image.Resampling.NEAREST).save(path)


def classification(folder, count, random, zoom=1):
    for number in range(count):
        save(folder / str(number % CLASSES) / f"{number}.jpg", random.integers(256, size=(8, 8, 3)), 64 * zoom)
    return folder


def segmentation(folder, count, random, zoom=1):
    for number in range(count):
        save(folder / "images" / f"{number}.jpg", random.integers(256, size=(8, 8, 3)), 96 * zoom)
        save(folder / "masks" / f"{number}.png", random.integers(SEGMENTED, size=(4, 4)), 96 * zoom)
    return folder


def detection(folder, count, random, zoom=1):
    images, objects = [], []
    for number in range(count):
        save(folder / "images" / f"{number}.jpg", random.integers(256, size=(8, 8, 3)), 80 * zoom)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": 80 * zoom, "height": 80 * zoom})
        for cell in random.choice(BOXES, 7, replace=False).tolist():
            box = [8 * zoom * each for each in (cell % 10, cell // 10, 1, 1)]
            objects.append({"id": len(objects), "image_id": number, "category_id": cell % 20, "bbox": box})
    categories = [{"id": number, "name": f"class {number}"} for number in range(20)]
    (folder / "truth.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return folder / "truth.json"
