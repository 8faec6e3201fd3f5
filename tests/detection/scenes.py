"""Small sets of boxes, written as users' files."""

import json

import numpy as np
import torch
from hotcoco import mask as rle
from PIL import Image, ImageDraw

import surefoot
from surefoot.engine.findings import CLEAN


def truth_of(objects, images=1, categories=((1, "a"),), size=(1000, 1000)):
    """From (image id, category id, [x, y, width, height]), and 1 after that for a crowd."""
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": size[0], "height": size[1]} for n in range(images)],
        "categories": [{"id": number, "name": name} for number, name in categories],
        "annotations": [
            {"id": n + 1, "image_id": i, "category_id": c, "bbox": b, "area": b[2] * b[3], "iscrowd": sum(crowd)}
            for n, (i, c, b, *crowd) in enumerate(objects)
        ],
    }


def results_of(boxes):
    return [{"image_id": i, "category_id": c, "bbox": box, "score": score} for i, c, box, score in boxes]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def scored(folder, truth, boxes, methods="vanilla", **task):
    files = written(folder / "results.json", results_of(boxes)), written(folder / "truth.json", truth)
    return surefoot.score(*files, methods=methods, settings={"task": task}).findings


def values(findings, method="vanilla", condition=CLEAN):
    return {name: each.value for name, each in findings.evaluations[method, condition].metrics.items()}


def table(findings, name):
    found = next(each for each in findings.tables if each.name == name)
    return [dict(zip(found.columns, row, strict=True)) for row in found.rows]


def random_scene(seed, images=12, classes=(1, 4, 9), crowds=0.15):
    """On a coarse grid, so that scores tie, IoUs tie, and IoUs fall exactly on thresholds."""
    random, objects, boxes = np.random.default_rng(seed), [], []

    def box():
        return [*random.integers(0, 8, 2).tolist(), *random.integers(4, 12, 2).tolist()]

    for image in range(images):
        for _ in range(random.integers(0, 7)):
            label, place = int(random.choice(classes)), box()
            objects.append((image, label, place, int(random.random() < crowds)))
            for _ in range(random.integers(0, 3)):
                near = (np.array(place) + random.integers(-1, 2, 4)).tolist()
                boxes.append((image, label, near, int(random.integers(5, 21)) / 20))
        boxes += [(image, int(random.choice(classes)), box(), int(random.integers(1, 15)) / 20) for _ in range(3)]
    random.shuffle(order := np.arange(len(boxes)))
    return truth_of(objects, images, [(n, f"class {n}") for n in classes]), [boxes[at] for at in order]


def squares(folder, count=10, size=(64, 48)):
    """A COCO set of black images, each with one red or green square."""
    objects = []
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        pixels, x, y = np.zeros((size[1], size[0], 3), np.uint8), 10 + 2 * n, 8 + n
        pixels[y : y + 16, x : x + 16, n % 2] = 255
        Image.fromarray(pixels).save(folder / f"{n}.png")
        objects.append((n, (1, 3)[n % 2], [x, y, 16, 16]))
    return written(folder / "truth.json", truth_of(objects, count, [(1, "red"), (3, "green")], size))


def voc_xml(objects, size=(64, 48)):
    """From (name, corners), and any more XML to go into the object."""

    def entry(name, corners, more=""):
        box = "".join(f"<{tag}>{v}</{tag}>" for tag, v in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"

    body = "".join(entry(*each) for each in objects)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{body}</annotation>"


def blob_scene(seed, images=12, size=(200, 150)):
    """COCO's truth and results for ragged masks of every size. Crowds are uncompressed run-length codes."""
    random, objects, shapes, results = np.random.default_rng(seed), [], [], []

    def blob(centre, radius):
        points = centre + radius * random.uniform(0.7, 1.1, 9) * np.exp(2j * np.pi * np.arange(9) / 9)
        polygon = [np.column_stack([points.real, points.imag]).round(1).ravel().tolist()]
        return polygon, rle.merge(rle.frPyObjects(polygon, *size[::-1]))

    for image in range(images):
        for _ in range(random.integers(0, 6)):
            centre, radius = complex(*random.uniform(30, 130, 2)), random.choice([12, 30, 70])
            (polygon, code), label, is_crowd = blob(centre, radius), int(random.integers(1, 3)), random.random() < 0.2
            edges = np.flatnonzero(np.diff(rle.decode(code).ravel("F"), prepend=0))
            runs = {"size": size[::-1], "counts": np.diff([0, *edges, size[0] * size[1]]).tolist()}
            objects.append((image, label, rle.toBbox(code).tolist(), int(is_crowd)))
            shapes.append({"segmentation": runs if is_crowd else polygon, "area": int(rle.area(code))})
            for _ in range(random.integers(0, 4)):
                _, code = blob(centre + complex(*random.normal(0, radius / 12, 2)), radius * random.choice([1, 1, 0.6]))
                (entry,) = results_of([(image, label, rle.toBbox(code).tolist(), int(random.integers(1, 21)) / 20)])
                results.append(entry | {"segmentation": code | {"counts": code["counts"].decode()}})
    truth = truth_of(objects, images, [(1, "a"), (2, "b")], size)
    return truth | {"annotations": [one | two for one, two in zip(truth["annotations"], shapes, strict=True)]}, results


def text(corners, scale=1):
    return " ".join(f"{value / scale:.6f}" for value in corners.ravel())


def bars(folder, count=10):
    """A YOLO set of black images of 120 by 90, each with one white, tilted bar."""
    for number in range(count):
        turn = np.exp(1j * (0.3 + number / 4))
        points = 55 + number + 45j + turn * np.array([-25 - 9j, 25 - 9j, 25 + 9j, -25 + 9j])
        corners = np.column_stack([points.real, points.imag])
        image = Image.new("RGB", (480, 360))
        ImageDraw.Draw(image).polygon((corners * 4).ravel().tolist(), "white")
        written(folder / "labels" / f"{number}.txt", f"0 {text(corners / [120, 90])}")
        (folder / "images").mkdir(exist_ok=True)
        image.reduce(4).save(folder / "images" / f"{number}.png")
    return folder


def bright_mask(images):
    """Finds the bright pixels. On noise it finds nothing, and then gives no masks either."""
    found = []
    for mask in images[:, 0] > 0.5:
        points = mask.nonzero().flip(1)
        box = torch.cat([points.amin(0), points.amax(0) + 1])[None] if 0 < mask.float().mean() < 0.3 else None
        found.append(([], [], []) if box is None else (box, [0.9], [0], mask[None, None].float()))
    return found


def bright_bar(images):
    """Fits a rectangle to the bright pixels, by their moments."""
    found = []
    for mask in images[:, 0] > 0.5:
        points = mask.nonzero().flip(1) + 0.5
        variances, axes = torch.linalg.eigh(points.T.cov())
        corners = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]) * (3 * variances).sqrt() @ axes.T
        found.append({"boxes": (corners + points.mean(0))[None], "scores": [0.9], "labels": [0]})
    return found
