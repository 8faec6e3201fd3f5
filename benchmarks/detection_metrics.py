"""All of surefoot's detection metrics against COCO's AP alone, on generated images of 100 boxes and 80 classes.

    python benchmarks/detection_metrics.py [--images 5000]

Everyone starts from boxes that are already in memory, in their own form. The peers are pared down to what `map`
needs. `--usual` leaves their defaults, which add three object sizes and two caps and take several times as long.
"""

import argparse
import contextlib
import copy
import io
from functools import partial

import numpy as np
import torch
from timing import best_seconds, show

from surefoot.core.images import Batch
from surefoot.core.metric import LAST_RESULT, Layout
from surefoot.data.classes import numbered
from surefoot.data.splits import block_count
from surefoot.metrics.intervals import DRAWS, resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.tasks.detection.boxes import Found, Objects, as_table
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.task import Detection

CLASSES, BOXES = 80, 100


def scene(random):
    """Rows of corners, class and crowd or score. As in COCO: about 7 objects of 3 classes, and mostly low scores."""

    def places(count):
        near = random.uniform(0, 400, (count, 2))
        return np.hstack([near, near + random.uniform(20, 240, (count, 2))])

    count, present = random.integers(1, 14), random.integers(CLASSES, size=3)
    objects = np.column_stack([places(count), random.choice(present, count), 2 * (random.random(count) < 0.01)])
    near = objects[random.integers(count, size=3 * count), :5]
    near[:, :4] += random.uniform(-9, 9, (len(near), 4))
    rest = BOXES - len(near)
    labels = np.where(random.random(rest) < 0.5, random.choice(present, rest), random.integers(CLASSES, size=rest))
    scores = np.concatenate([random.beta(2, 2, len(near)), random.beta(1, 8, rest)])
    return objects, np.column_stack([np.vstack([near, np.column_stack([places(rest), labels])]), scores])


def ours(found, targets, draws, shape="box"):
    LAST_RESULT.clear()  # or a repeat would find its AP ready
    task, count = Detection(numbered(CLASSES), (), DetectionOptions(), shape), len(found)
    positions, blocks = torch.arange(count), block_count(count)
    batch = Batch(None, targets, positions, positions % blocks, positions)
    metric_set = MetricSet(task.metric_types("labelled"), Layout(CLASSES, blocks))
    metric_set.update(task.outcomes(task.merge([found], batch), batch))
    return metric_set.compute(resample(blocks, count, draws=draws)).metrics[task.profile.quality].value


def as_coco(scenes):
    def entries(side):
        for image, pair in enumerate(scenes):
            for x1, y1, x2, y2, label, last in pair[side].tolist():
                yield {"image_id": image + 1, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}, last

    truth = {
        "info": {},
        "images": [{"id": n + 1, "width": 640, "height": 640, "file_name": f"{n}.jpg"} for n in range(len(scenes))],
        "categories": [{"id": n + 1, "name": str(n)} for n in range(CLASSES)],
        "annotations": [
            entry | {"id": n + 1, "iscrowd": int(kind > 0), "area": entry["bbox"][2] * entry["bbox"][3]}
            for n, (entry, kind) in enumerate(entries(0))
        ],
    }
    return truth, [entry | {"score": score} for entry, score in entries(1)]


def peer(evaluator, truth, results, usual, kind="bbox"):
    evaluation = evaluator(truth, results, kind)
    if not usual:
        params = evaluation.params
        params.areaRng, params.areaRngLbl, params.maxDets = [[0, 1e10]], ["all"], [100]
        evaluation.params = params
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
    return precision[precision >= 0].mean()


def main(images, usual):
    import hotcoco
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    random = np.random.default_rng(0)
    scenes = [scene(random) for _ in range(images)]
    run = partial(
        ours, [Found(as_table(boxes)) for _, boxes in scenes], [Objects(as_table(true)) for true, _ in scenes]
    )
    truth, results = as_coco(scenes)
    maps = {"ours": run(0)}
    with contextlib.redirect_stdout(io.StringIO()):
        fast, slow = hotcoco.COCO(copy.copy(truth)), COCO()
        slow.dataset = truth
        slow.createIndex()
        peers = {
            "hotcoco": partial(peer, hotcoco.COCOeval, fast, fast.loadRes(results)),
            "pycocotools": partial(peer, COCOeval, slow, slow.loadRes(results)),
        }

        def seconds(name):
            def evaluate():
                maps[name] = peers[name](usual)

            return best_seconds(evaluate, repeats=3 if name == "hotcoco" else 1, warm_up=False)[0]

        plain, whole = best_seconds(partial(run, 0), partial(run, DRAWS), warm_up=False)
        times = {name + ", pared" * (not usual): seconds(name) for name in peers}
    for case, own in (("all metrics", plain), ("all metrics with intervals", whole)):
        for name, theirs in times.items():
            show(f"{images:,} images, {case}", own, name, theirs)
    print("mAP:", ", ".join(f"{name} {value:.9f}" for name, value in maps.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--usual", action="store_true")
    main(**vars(parser.parse_args()))
