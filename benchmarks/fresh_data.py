"""Whether a saved guard does on fresh data what its report says.

    python benchmarks/fresh_data.py [--trials N] [--first-seed N] [WORD ...]

Each trial draws a data set from a simulated world, makes a run with default settings (but no shifts, which change
nothing about a guard), loads the saved guard, and applies it to a large fresh set. For each regime it prints every
reported figure beside the real one, and how often the real one lay in the reported 95% interval. WORD picks regimes by
a part of their name. The exit status is 1 if a regime misses a target.
"""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score
from worlds import Boxes, Images, Logits, Masks, TaggedImages, Tags

import surefoot

LEAST_COVERED = 0.9
MOST_AUROC_LOST = 0.01  # on average over the trials; a single trial may lose three times as much

# A world, and the arguments of its run.
REGIMES = {
    "2 classes, 1 each": (Images(2, 1), {}),
    "2 classes, 30 each": (Images(2, 30), {}),
    "10 classes, 3 each": (Images(10, 3), {}),
    "10 classes, 30 each, unknowns": (Images(10, 30, unknowns=120), {}),
    "10 classes, 6 each, unknowns": (Images(10, 6, unknowns=120), {}),
    "10 classes, 30 each, validation, promise": (Images(10, 30), {"validation": True, "max_error": 0.1}),
    "10 classes, 30 each, pixels as features": (Images(10, 30, unknowns=120, on_pixels=True), {}),
    "10 classes, 3 each in 10 copies, promise": (Images(10, 3, copies=10), {"max_error": 0.1}),
    "20 classes, 8 missing": (Images(20, 30, present=12), {}),
    "50 classes, long tail": (Images(50, 8, long_tail=True), {}),
    "50 classes, 10 each": (Images(50, 10), {}),
    "100 classes, 1 each, unknowns": (Images(100, 1, unknowns=120), {}),
    "100 classes, 3 each, promise": (Images(100, 3), {"max_error": 0.1}),
    "100 classes, 3 each, validation": (Images(100, 3), {"validation": True}),
    "1,000 classes, 1 each": (Images(1000, 1, fresh=5000), {}),
    "second opinion, 10 classes, 30 each, unknowns": (Images(10, 30, unknowns=120, blind=12, encoder="latent"), {}),
    "second opinion, learning from unknowns": (
        Images(10, 30, unknowns=120, blind=12, encoder="latent"),
        {"learn_unknowns": True},
    ),
    "second opinion, 20 classes, 8 missing": (Images(20, 30, present=12, encoder="latent"), {}),
    "second opinion, 50 classes, long tail": (Images(50, 8, long_tail=True, encoder="latent"), {}),
    "second opinion, 100 classes, 1 each, unknowns": (Images(100, 1, unknowns=120, encoder="latent"), {}),
    "second opinion, 10 each in 5 copies, promise": (Images(10, 10, copies=5, encoder="latent"), {"max_error": 0.1}),
    "second opinion, from a useless encoder": (Images(10, 12, encoder="noise"), {}),
    "logits, 1,000 classes, 3 each": (Logits(1000, 3000, fresh=10_000), {}),
    "logits, 100 classes, 30 each, promise": (Logits(100, 3000), {"max_error": 0.05}),
    "logits, rare class": (Logits(2, 2000, rare=0.015), {}),
    "logits, rare class, promises": (Logits(2, 8000, rare=0.02), {"max_error": 0.01, "max_miss": {1: 0.1}}),
    "logits, rare class, misses on all labels": (Logits(2, 4000, rare=0.02), {"max_miss": {1: 0.1}}),
    "logits, uneven groups": (Logits(4, 100, uneven=True), {}),
    "logits, uneven groups, promise": (Logits(4, 1000, uneven=True), {"max_error": 0.1}),
    "logits, uneven groups, promise out of reach": (Logits(4, 400, uneven=True), {"max_error": 0.03}),
    "logits, promise out of reach": (Logits(4, 200), {"max_error": 0.01, "max_miss": {1: 0.05}}),
    "logits, uneven groups, validation, promise": (
        Logits(4, 300, uneven=True),
        {"validation": True, "max_miss": {1: 0.1}},
    ),
    "tags, 20 labels, 100 images": (Tags(20, 100), {}),
    "tags, 80 labels, 1,000 images, validation": (Tags(80, 1000, fresh=10_000), {"validation": True}),
    "tags, promises": (Tags(10, 1500), {"max_error": 0.1, "max_miss": {1: 0.1, "labels": 0.1}}),
    "tags, uneven groups, promises": (
        Tags(10, 500, uneven=True, fresh=10_000),
        {"max_error": 0.15, "max_miss": {0: 0.1}},
    ),
    "tags, audit, unknowns": (TaggedImages(6, 50, unknowns=120, fresh=5000), {}),
    "masks, 10 images": (Masks(10), {}),
    "masks, 60 images, validation": (Masks(60), {"validation": True}),
    "masks, 100 images, promises": (Masks(100), {"max_error": 0.1, "max_miss": 0.1}),
    "masks, whole images promised": (Masks(300, min_dice=0.5), {"max_error": 0.1}),
    "masks, whole images promised, empty predictions, validation": (
        Masks(300, empty=0.3, min_dice=0.5),
        {"max_error": 0.2, "validation": True},
    ),
    "masks, whole images and misses promised": (Masks(300, min_dice=0.5), {"max_error": 0.15, "max_miss": 0.1}),
    "boxes, whole images promised": (Boxes(600, crowded=0.15, allowed=0), {"max_error": 0.25}),
    "boxes, whole images, one error allowed": (Boxes(100, crowded=0.15, allowed=1), {}),
    "masks, 40 images, misses on all labels": (Masks(40), {"max_miss": 0.1}),
    "boxes, 30 images": (Boxes(30), {}),
    "boxes, crowded, validation": (Boxes(150, crowded=0.15), {"validation": True}),
    "boxes, crowded, promise": (Boxes(600, crowded=0.15), {"max_error": 0.2}),
    "boxes, misses promised": (Boxes(300), {"max_miss": 0.1}),
    "boxes, misses near the floor": (Boxes(300, lost=0.09), {"max_miss": 0.1}),
}


@dataclass
class Outcome:
    """Of one regime. Each list has an entry for each trial in which the figure was defined."""

    figures: dict = field(default_factory=lambda: defaultdict(list))  # (reported, low, high, real), by name
    promises: dict = field(default_factory=lambda: defaultdict(list))  # (certified bound, real), by promise
    auroc_gains: list = field(default_factory=list)  # the guard's AUROC on fresh answers, less the bare model's

    def covered(self, name):
        _, low, high, real = np.array(self.figures[name]).T
        return (low - 1e-9 <= real) & (real <= high + 1e-9)

    @property
    def coverage(self):
        """Over all figures and trials."""
        return np.concatenate([self.covered(name) for name in self.figures]).mean()

    def misses(self):
        """The targets that it misses, in words."""
        found = ["the figures are covered too rarely"] if self.coverage < LEAST_COVERED else []
        # With a few dozen trials, one figure in twenty falls short by chance, so a single one must do so measurably.
        for name in self.figures:
            if stats.binom.cdf(self.covered(name).sum(), len(self.covered(name)), LEAST_COVERED) < 0.1:
                found.append(f"{name} is covered too rarely")
        if np.mean(self.auroc_gains) < -MOST_AUROC_LOST or min(self.auroc_gains) < -3 * MOST_AUROC_LOST:
            found.append("the guard ranks answers worse than the bare model")
        for (name, on_average), pairs in self.promises.items():
            excess = np.diff(pairs)[:, 0]
            too_often = (excess > 0).sum() > stats.binom.ppf(0.99, len(self.auroc_gains), 0.05)
            if (len(excess) > 1 and excess.mean() > 2.5 * stats.sem(excess)) if on_average else too_often:
                found.append(f"the promise on {name} is broken too often")
        return found


def check(regime, seeds):
    world, options = REGIMES[regime]
    outcome = Outcome()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            guard = world.run(seed, folder=Path(folder, "run"), **{"validation": False} | options)
            results = surefoot.Results.load(Path(folder, "run"))
        like_the_run, to_rank = world.apply(guard)
        real = like_the_run.all_figures()
        for row in results.rows():
            name = row["metric"] + ("" if row["dataset"] == "test" else f"@{row['dataset']}")
            reported = [row["value"], row["low"], row["high"], real.get(name)]
            if row["method"] == "guard" and np.isfinite(np.array(reported, float)).all():
                outcome.figures[name].append(reported)
        for promise in results.findings.guard.promises:
            if promise.bound is not None and np.isfinite(real[promise.metric]):
                outcome.promises[promise.metric, promise.expected].append((promise.bound, real[promise.metric]))
        bare = roc_auc_score(to_rank.bare_right, to_rank.bare_confidence)
        outcome.auroc_gains.append(roc_auc_score(to_rank.right, to_rank.confidence) - bare)
    return outcome


def show(regime, outcome):
    print(f"\n{regime}: {outcome.coverage:.1%} covered")
    for name, rows in outcome.figures.items():
        (reported, low, high, real), covered = np.mean(rows, 0), outcome.covered(name)
        means = f"reported {reported:.3f} ({low:.3f} to {high:.3f}), real {real:.3f}"
        print(f"  {name:20} {means}; covered in {covered.sum()} of {len(covered)}")
    for (name, _), pairs in outcome.promises.items():
        (bound, real), over = np.mean(pairs, 0), (np.diff(pairs) > 0).sum()
        print(f"  {name:20} promised {bound:.3f}, real {real:.3f}; over in {over} of {len(pairs)}")
    gains = outcome.auroc_gains
    print(f"  AUROC against the bare model's: {np.mean(gains):+.4f} on average, {min(gains):+.4f} at worst")
    for miss in outcome.misses():
        print(f"  MISSED: {miss}")
    sys.stdout.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("surefoot").setLevel(logging.ERROR)  # some regimes ask for promises that cannot be had
    missed = False
    for regime in (name for name in REGIMES if not arguments.words or any(word in name for word in arguments.words)):
        outcome = check(regime, range(arguments.first_seed, arguments.first_seed + arguments.trials))
        show(regime, outcome)
        missed |= bool(outcome.misses())
    sys.exit(missed)
