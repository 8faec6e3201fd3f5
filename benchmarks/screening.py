"""Screening guards on real classifier outputs: their cost, their promise and their test of the class mix.

    python benchmarks/screening.py FOLDER [RUNS]

FOLDER holds .npz files of `predictions` (probabilities) and `ground_truth`. Each file of ten classes stands for a whole
population, in which each class in turn is the positive one against the rest. A run draws its labelled images from it
with replacement, so what its guard does on the population is known exactly.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import surefoot

IMAGES, PREVALENCE, MISS = 2000, 0.01, 0.1
COSTS = {"miss": 20, "alarm": 1, "refer": 0.3}
ERROR_LIMITS = (0.01, 0.01), (0.3, 0.05)  # a prevalence, and --max-error
SURVEYS, SURVEYED = 10, (100, 300, 1000)
rng = np.random.default_rng(0)


def score(logits, labels, **options):
    rows = rng.integers(len(labels), size=IMAGES)
    # A little noise keeps the rows that are drawn twice from counting as copies of one image.
    return surefoot.score(logits[rows] + rng.normal(0, 1e-3, (IMAGES, 2)), labels[rows], progress=False, **options)


def least_cost(log_odds, weights, labels):
    """The cost of the best two thresholds, found on the population itself."""
    order = log_odds.argsort()
    no, yes = (weights * each for each in (labels * COSTS["miss"], (1 - labels) * COSTS["alarm"]))
    cleared, referred, alarmed = (np.append(0, each[order].cumsum()) for each in (no, weights * COSTS["refer"], yes))
    return (np.minimum.accumulate(cleared - referred) + referred + alarmed[-1] - alarmed).min()


def with_costs(logits, labels, found):
    weights = np.where(labels, PREVALENCE / labels.sum(), (1 - PREVALENCE) / (1 - labels).sum())
    results = score(logits, labels, costs=COSTS, prevalence=PREVALENCE)
    answers = results.guard(logits)
    accepted, label = answers.accepted.numpy(), answers.label.numpy()
    each = np.where(accepted, (label != labels) * np.where(labels, COSTS["miss"], COSTS["alarm"]), COSTS["refer"])
    found["Cost, over that of the best thresholds"].append(weights @ each / least_cost(logits[:, 1], weights, labels))
    found["Mean probability, over the prevalence"].append(weights @ answers.probs[:, 1].numpy() / PREVALENCE)
    said_yes = weights * accepted * label
    precision = said_yes[labels == 1].sum() / ((said_yes[labels == 1].sum() + said_yes[labels == 0].sum()) or 1)
    truths = {"cost": weights @ each, "answered": weights @ accepted, "ppv": precision}
    for name, truth in truths.items():
        if (reported := results.estimate(name, "guard")).defined:
            found[f"The interval of `{name}` holds the truth"].append(reported.low <= truth <= reported.high)
    results = score(logits, labels, costs=COSTS, prevalence=PREVALENCE, max_miss={1: MISS})
    answers = results.guard(logits[labels == 1])
    missed = (answers.accepted & (answers.label == 0)).float().mean()
    found["The bound on misses is untrue"].append(bool(missed > results.findings.guard.promises[0].bound))


def with_error_limit(logits, labels, found):
    for prevalence, level in ERROR_LIMITS:
        weights = np.where(labels, prevalence / labels.sum(), (1 - prevalence) / (1 - labels).sum())
        results = score(logits, labels, prevalence=prevalence, max_error=level)
        answers, promise = results.guard(logits), results.findings.guard.promises[0]
        accepted, title = weights * answers.accepted.numpy(), f"An error of {level:.0%} at {prevalence:.0%}"
        found[f"{title} is certified"].append(promise.kept)
        found[f"{title}: the share answered"].append(accepted.sum())
        wrong = accepted @ (answers.label.numpy() != labels)
        found[f"{title}: the bound is untrue"].append(wrong > (promise.bound or 1) * accepted.sum())


def class_mix(logits, labels, found):
    guard, sides = score(logits, labels).guard, [np.flatnonzero(labels == side) for side in (0, 1)]
    for images in SURVEYED:
        for title, share in (("No change", labels.mean()), (f"A fall to {PREVALENCE:.0%}", PREVALENCE)):
            for positives in rng.binomial(images, share, SURVEYS):
                rows = np.append(rng.choice(sides[0], images - positives), rng.choice(sides[1], positives))
                estimate = guard.survey(guard(logits[rows])).class_mix[1]
                found[f"{title} is reported, of {images:,} images"].append(estimate.moved)
                found["The interval of the share holds the truth"].append(estimate.low <= share <= estimate.high)


def main(folder, runs=20):
    for path in sorted(Path(folder).glob("*.npz")):
        saved, found = np.load(path), defaultdict(list)
        if (probs := saved["predictions"].astype(float).clip(1e-38)).shape[1] != 10:
            continue
        for run in range(int(runs)):
            log_odds = np.log(probs[:, run % 10] / np.delete(probs, run % 10, 1).sum(1))
            logits, labels = np.stack([0 * log_odds, log_odds], 1), (saved["ground_truth"].ravel() == run % 10) * 1
            with_costs(logits, labels, found)
            class_mix(logits, labels, found)
            with_error_limit(logits, labels, found)
        print(path.stem)
        for title, values in found.items():
            print(f"| {title} | {np.mean(values):.3f} | of {len(values):,} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
