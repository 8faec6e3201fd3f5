"""surefoot's metrics of instance masks against two peers' mask AP, on generated images of 100 masks and 80 classes.

    python benchmarks/mask_metrics.py [--images 1000]

Everyone starts from COCO's own forms, already in memory: true polygons, and run-length codes for the detections. We
also compute the boxes' AP, calibration and the counts, all with intervals. pycocotools and hotcoco are timed as people
call them, and pared down to what `mask_map` needs. The last case is the whole of `surefoot.score`, from the files to
the report.
"""

import argparse
import contextlib
import io
import json
import tempfile
from functools import partial
from pathlib import Path

import hotcoco
import numpy as np
from detection_metrics import as_coco, ours, peer, scene
from hotcoco import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import best_seconds, show

import surefoot
from surefoot.metrics.intervals import DRAWS
from surefoot.tasks.detection.boxes import Found, Objects, as_table
from surefoot.tasks.detection.shapes import UndrawnMasks

SIDE, CORNERS = 640, 24
PEERS = {"pycocotools": (COCO, COCOeval), "hotcoco": (hotcoco.COCO, hotcoco.COCOeval)}
CIRCLE = np.column_stack([wave(np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)) for wave in (np.cos, np.sin)])


def outlines(random, table):
    """A ragged ellipse in each box, as COCO's polygons."""
    near, far = table[:, None, :2], table[:, None, 2:4]
    points = (near + far + (far - near) * CIRCLE * random.uniform(0.85, 1, (len(table), CORNERS, 1))) / 2
    return points.round(1).reshape(len(table), 1, -1).tolist()


def code_of(polygons):
    return {"size": [SIDE, SIDE], "counts": rle.frPoly(polygons[0], SIDE, SIDE)["counts"].decode()}


def write_scenes(images, folder):
    """The files of the detections and of the truth; and the scenes, true polygons and detections' codes in them."""
    random = np.random.default_rng(0)
    scenes = [scene(random) for _ in range(images)]
    polygons = [outlines(random, objects) for objects, _ in scenes]
    codes = [list(map(code_of, outlines(random, boxes))) for _, boxes in scenes]
    truth, results = as_coco(scenes)
    files = folder / "found.json", folder / "truth.json"
    for file, content, entries, shapes in zip(
        files, (results, truth), (results, truth["annotations"]), (codes, polygons), strict=True
    ):
        for entry, shape in zip(entries, (each for own in shapes for each in own), strict=True):
            entry["segmentation"] = shape
        file.write_text(json.dumps(content))
    return files, scenes, polygons, codes


def main(images, folder):
    (files, scenes, polygons, codes), maps = write_scenes(images, folder), {}

    def metrics():
        true, found = ([UndrawnMasks(each).scaled(SIDE, SIDE) for each in side] for side in (polygons, codes))
        targets = [Objects(as_table(rows), shapes=masks) for (rows, _), masks in zip(scenes, true, strict=True)]
        boxes = [Found(as_table(rows), shapes=masks) for (_, rows), masks in zip(scenes, found, strict=True)]
        maps["ours"] = ours(boxes, targets, DRAWS, "mask")

    def load(name):
        annotations = PEERS[name][0](str(files[1]))
        return annotations, annotations.loadRes(str(files[0]))

    def evaluate(name, loaded, usual):
        maps[name] = peer(PEERS[name][1], *loaded, usual, "segm")

    once = partial(best_seconds, repeats=1, warm_up=False)
    with contextlib.redirect_stdout(io.StringIO()):
        (own,) = best_seconds(metrics, repeats=2, warm_up=False)
        (whole,) = once(partial(surefoot.score, *files, out=folder / "run"))
    for name in PEERS:
        with contextlib.redirect_stdout(io.StringIO()):
            # pycocotools keeps the masks that it has drawn, so a peer loads afresh each time.
            usual, pared = (once(partial(evaluate, name, load(name), usual))[0] for usual in (True, False))
            (loading,) = once(partial(load, name))
        show(f"{images:,} images, all metrics with intervals", own, name, usual)
        show(f"{images:,} images, all metrics with intervals", own, f"{name}, pared", pared)
        show("    score from files, with calibrators, guard and report", whole, name, loading + usual)
    print("mask mAP:", ", ".join(f"{name} {value:.9f}" for name, value in maps.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1000)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().images, Path(scratch))
