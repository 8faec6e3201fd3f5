"""Simulated populations, and how often the intervals of a sample hold the population's own figures.

Run `python tests/metrics/populations.py [TRIALS] [WORD]` to measure every case, or those with that word in their name.
"""

import math
import sys
from collections import defaultdict
from functools import cache

import numpy as np
import torch

from surefoot.core.images import Batch
from surefoot.core.metric import Estimate, Layout
from surefoot.core.predictions import Predictions
from surefoot.data.splits import block_count
from surefoot.metrics.abstention import Terms, on_mix, on_pure_set
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.ood import separation
from surefoot.metrics.registry import for_every_task
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.detection.boxes import Found, Objects
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.segmentation.task import Segmentation

COUNTS = ("ct", "cf", "ut", "uf", "tp", "fp", "fn")  # these grow with the sample; their rates are checked


def evaluated(task, output, batch, groups, draws, scope="detailed"):
    blocks, added = block_count(groups), () if scope == "unlabelled" else for_every_task()
    metric_types = MetricSet([*task.metric_types(scope), *added], Layout(len(task.classes), blocks))
    metric_types.update(task.outcomes(output, batch))
    resampling = resample(blocks, groups, int(scope == "unlabelled"), draws)
    return metric_types.compute(resampling), resampling


def batch_of(targets, groups):
    positions = torch.arange(len(groups))
    return Batch(None, targets, positions, torch.as_tensor(groups) % block_count(int(groups[-1]) + 1), positions)


def class_names(count):
    return tuple(map(str, range(count)))


def classifier(margin, spread=2.0, classes=3, sharpened=1.0, slips=0.0, sizes=(1, 1), hard=0.0, unknown=False):
    """Calibrated, until its logits are `sharpened` or a share of its labels, `slips`, is changed at random.

    One group in ten has the second of the `sizes`, and a margin that is lower by `hard`.
    """

    def sample(rng, count, draws):
        large = rng.random(count) < 0.1
        groups = np.arange(count).repeat(np.where(large, sizes[1], sizes[0]))
        own = (margin - hard * large + rng.normal(0, spread, count) * (sizes[1] > 1))[groups]
        logits = rng.normal(0, spread / 2, (len(groups), classes))
        logits[np.arange(len(groups)), rng.integers(classes, size=len(groups))] += rng.normal(own, spread)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        labels = (labels + (rng.random(count) < slips)[groups]) % classes
        task, output = Classification(class_names(classes)), Predictions(torch.from_numpy(logits * sharpened).float())
        clean, resampling = evaluated(task, output, batch_of(torch.from_numpy(labels), groups), count, draws)
        clean |= on_pure_set(clean, resampling, Terms())
        if not unknown:
            return clean
        logits = rng.normal(0, 1.5, (count, classes))
        logits[:, 0] += margin * (rng.random(count) < 0.02)  # a few look as familiar as any
        output, batch = Predictions(torch.from_numpy(logits).float()), batch_of(None, np.arange(count))
        sets = clean, resampling, *evaluated(task, output, batch, count, draws, "unlabelled")
        return separation(*sets) | on_mix(*sets, Terms())

    return sample, max(200_000, 2_000_000 // (classes + 2)) // (1 + sizes[1] // 8)


def segmenter(failures=0.0):
    """Images differ in difficulty, the last class is in a third of them, and a share of them fails outright."""

    def sample(rng, count, draws):
        areas = rng.beta(2, 8, (count, 2)) * [1, 0.5] * (rng.random((count, 2)) < [1, 0.33])
        place = np.linspace(0, 1, 256)
        masks = np.where(place < areas[:, :1], 1, 2 * (place > 1 - areas[:, 1:]))
        margin = rng.normal(5, 0.8, (count, 1, 1))
        seen = masks * (rng.random((count, 1)) >= failures)
        logits = rng.normal(0, 1.5, (count, 3, 256)) + margin * np.eye(3)[seen].transpose(0, 2, 1)
        output = Predictions(torch.from_numpy(logits).float().view(count, 3, 16, 16))
        batch = batch_of(torch.from_numpy(masks).view(count, 16, 16), np.arange(count))
        clean, resampling = evaluated(Segmentation(class_names(3)), output, batch, count, draws)
        return clean | on_pure_set(clean, resampling, Terms())

    return sample, 3000


def detector(recall, false_alarms):
    """One image in ten is crowded and harder. The classes are unevenly common."""

    def image(rng):
        crowded = rng.random() < 0.1
        count, alarms = rng.poisson(15 if crowded else 2), rng.poisson(false_alarms * (4 if crowded else 1))
        corners = np.arange(count + alarms)[:, None] * [30, 0, 30, 0] + [0.0, 0, 20, 20]
        labels = rng.choice(3, count + alarms, p=[0.6, 0.3, 0.1])
        objects = np.column_stack([corners, labels, labels * 0])[:count]
        scores = np.concatenate([rng.beta(6, 1.2, count), rng.beta(2, 2, alarms)])
        boxes = np.column_stack([corners + rng.normal(0, 0.8 + 0.5 * crowded, corners.shape), labels, scores])
        kept = np.concatenate([rng.random(count) < recall ** (1 + 2 * crowded), np.ones(alarms, bool)])
        return Objects(torch.from_numpy(objects)), Found(torch.from_numpy(boxes[kept]))

    def sample(rng, count, draws):
        objects, found = zip(*(image(rng) for _ in range(count)), strict=True)
        task, batch = Detection(class_names(3), (), DetectionOptions()), batch_of(list(objects), np.arange(count))
        clean, resampling = evaluated(task, task.merge([list(found)], batch), batch, count, draws)
        return clean | on_pure_set(clean, resampling, Terms())

    return sample, 20_000


# Each population, with the numbers of groups to draw from it.
CASES = {
    "ordinary": (classifier(4, classes=10, sharpened=1.5), (50, 300, 3000)),
    "100 classes": (classifier(7, classes=100), (100, 1000)),
    "99% right": (classifier(8), (50, 300, 2000)),
    "99.9% right": (classifier(11), (50, 300, 3000)),
    "99.9% right, overconfident": (classifier(11, classes=2, sharpened=3), (100, 1000)),
    "always sure, 3% wrong": (classifier(16, spread=0.5, slips=0.03), (50, 300)),
    "a few confident mistakes": (classifier(7, slips=0.005), (100, 1000)),
    "even groups": (classifier(7, sizes=(8, 8), slips=0.01), (15, 100)),
    "uneven groups": (classifier(7, sizes=(2, 60), hard=5), (30, 100, 400)),
    "unknowns": (classifier(6, unknown=True), (50, 1000)),
    "unknowns, 99.9% right": (classifier(12, unknown=True), (50, 500)),
    "masks": (segmenter(), (8, 40)),
    "masks, 10% fail": (segmenter(0.1), (10, 30)),
    "boxes": (detector(0.85, 0.5), (10, 40, 200)),
    "boxes, 99% found": (detector(0.995, 0.02), (10, 60)),
}


def intervals_of(evaluation):
    """Every interval, with those of classes and bins under names such as recall[2]."""
    found = {name: each for name, each in evaluation.metrics.items() if name not in COUNTS}
    details = evaluation.details
    tables = {
        "recall": details["per_class"][:, 1:4] if "per_class" in details else details.get("class_recall", ()),
        "bin": details["reliability"][2:].T if "reliability" in details else (),
        "iou": details.get("iou", ()),
    }
    for name, table in tables.items():
        found |= {f"{name}[{number}]": Estimate(*row.tolist()) for number, row in enumerate(table)}
    return found


@cache
def truth_of(case):
    (sample, size), _ = CASES[case]
    return {name: each.value for name, each in intervals_of(sample(np.random.default_rng(0), size, 0)).items()}


def measure(case, count, trials, draws=1000):
    """Each figure's coverage, among the samples in which it is defined; and the median width of its interval."""
    (sample, _), _ = CASES[case]
    truth, rng, held, widths = truth_of(case), np.random.default_rng(count), defaultdict(list), defaultdict(list)
    for _ in range(trials):
        for name, each in intervals_of(sample(rng, count, draws)).items():
            if not math.isnan(each.low + truth.get(name, math.nan)):
                kind = name.replace("[", " by class[").partition("[")[0].replace("bin by class", "bins")
                held[kind].append(each.low - 1e-6 <= truth[name] <= each.high + 1e-6)
                widths[kind].append(each.high - each.low)
    enough = [name for name in held if len(held[name]) >= trials / 4]
    return {name: np.mean(held[name]) for name in enough}, {name: np.median(widths[name]) for name in enough}


if __name__ == "__main__":
    trials, word = int((sys.argv[1:] or [400])[0]), "".join(sys.argv[2:])
    for case, (_, counts) in CASES.items():
        for count in counts if word in case else ():
            shares, _ = measure(case, count, trials)
            lowest = sorted(shares, key=shares.get)
            shown = [name for name in lowest if shares[name] < 0.93] or lowest[:1]
            print(f"{case}, {count}:", ", ".join(f"{name} {shares[name]:.1%}" for name in shown), flush=True)
