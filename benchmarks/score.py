"""`surefoot.score`, intervals included, against the bare point values of its peers.

    python benchmarks/score.py [logits] [start] [masks] [slices] [boxes]

logits: 50,000 x 1,000 in memory. torchmetrics gets one softmax for all its metrics, and no checks of its input. It has
no NLL or Brier score, so plain torch supplies them; and no AURC, AUGRC or adaptive ECE, which only we compute. Its
class-wise ECE takes a call for each class, so it is timed with and without. We always compute it, and make a guard.
start: the command line on 200 rows, report included, against a process that only imports torchmetrics.
masks, slices (many small masks), boxes: from files. We also calibrate, measure each calibrator, make a guard and write
the report.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from detection_metrics import as_coco, peer, scene
from peer_torchmetrics import with_torchmetrics
from PIL import Image
from pixel_metrics import make_batch, with_torchmetrics_tuned
from timing import best_seconds, show

import surefoot
from surefoot.core.metric import LAST_RESULT


def make_logits(rows, classes):
    """About three quarters of them are right."""
    labels, lead = torch.randint(classes, (rows,)), 8.5 + 2 * torch.randn(rows, 1)
    return torch.empty(rows, classes).normal_(std=2).scatter_add_(1, labels[:, None], lead), labels


def logits(folder):
    data, found = make_logits(50_000, 1000), {}
    one, usual, bare, same = best_seconds(
        lambda: found.update(ours=surefoot.score(*data, methods="vanilla")),
        partial(surefoot.score, *data),
        partial(with_torchmetrics, *data, classwise=False),
        lambda: found.update(theirs=with_torchmetrics(*data, classwise=True)),
        repeats=2,
    )
    for case, ours in (("one method", one), ("default, with a temperature", usual)):
        show(f"50,000 x 1,000 logits, {case}", ours, "torchmetrics", same)
        show("    the peer without class-wise ECE", ours, "torchmetrics", bare)
    gap, worst = max((abs(found["ours"][name] - float(value)), name) for name, value in found["theirs"].items())
    print(f"    the largest difference is {gap:.0e} ({worst})")


def start(folder):
    values, labels = make_logits(200, 10)
    header = ",".join(["label", *(f"logit_{number}" for number in range(10))])
    np.savetxt(folder / "few.csv", torch.column_stack([labels, values]), "%g", ",", header=header, comments="")
    runs, run = count(), partial(subprocess.run, check=True, capture_output=True, cwd=folder)
    ours, theirs = best_seconds(
        lambda: run([sys.executable, "-m", "surefoot", "score", "few.csv", "--out", f"start-{next(runs)}"]),
        lambda: run([sys.executable, "-c", "import torchmetrics"]),
        repeats=2,
        warm_up=False,
    )
    show("the command line on 200 x 10 logits", ours, "import torchmetrics", theirs)


def masks(folder, images=20, classes=21, side=512):
    (folder := folder / f"masks-of-{side}").mkdir()
    arrays, truth = folder / "logits", folder / "masks"
    arrays.mkdir(), truth.mkdir()
    for number in range(images):
        values, mask = (each[0] for each in make_batch(classes, (side, side)))
        np.savez(arrays / f"{number}.npz", logits=values.numpy())
        Image.fromarray(mask.byte().numpy()).save(truth / f"{number}.png")

    def script():
        pairs = [(np.load(arrays / f"{n}.npz")["logits"], Image.open(truth / f"{n}.png")) for n in range(images)]
        with_torchmetrics_tuned([(torch.from_numpy(z)[None], torch.tensor(np.array(m))[None].long()) for z, m in pairs])

    runs = (folder / f"masks-{number}" for number in count())  # a second run into one folder would find its cache
    ours, theirs = best_seconds(lambda: surefoot.score(arrays, truth, out=next(runs)), script, repeats=2, warm_up=False)
    show(f"{images} saved masks of {classes} x {side} x {side}", ours, "torchmetrics, tuned", theirs)


def slices(folder):
    masks(folder, images=600, classes=2, side=128)


def boxes(folder, images=2000):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    random, truth, found = np.random.default_rng(0), folder / "truth.json", folder / "found.json"
    for file, content in zip((truth, found), as_coco([scene(random) for _ in range(images)]), strict=True):
        file.write_text(json.dumps(content))

    def script():
        with contextlib.redirect_stdout(io.StringIO()):
            annotations = COCO(truth)
            peer(COCOeval, annotations, annotations.loadRes(str(found)), usual=False)

    runs = (folder / f"boxes-{number}" for number in count())

    def scored():
        LAST_RESULT.clear()  # or a repeat would find its AP ready
        surefoot.score(found, truth, out=next(runs))

    ours, theirs = best_seconds(scored, script, repeats=2, warm_up=False)
    show(f"saved boxes of {images:,} images", ours, "pycocotools, pared", theirs)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (logits, start, masks, slices, boxes)}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or cases:
            cases[name](Path(scratch))
