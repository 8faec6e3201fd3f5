"""How often promises fail on real classifier outputs, and what they leave answered.

    python benchmarks/promises.py FOLDER

FOLDER holds .npz files of `predictions` (probabilities) and `ground_truth`. Each file stands for a whole population.
A trial draws its held-out images from it with replacement, so the true error at any threshold is known exactly.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from surefoot.calibration.temperature import best_temperature
from surefoot.conformal.promises import ErrorPlan, Positives, ScoredAnswers, bound_misses
from surefoot.conformal.quantiles import CONFORMITIES, conformal_threshold
from surefoot.core.predictions import Predictions
from surefoot.tasks.deciders import Decider

TRIALS, ERROR, MISS, COVERAGE, PREVALENCE = 1000, 0.02, 0.05, 0.95, 0.02
rng = np.random.default_rng(0)


def errors(scores, wrong, doubt, images):
    """The share of trials that certify the level, that certify something untrue, and the mean share answered."""

    def drawn(count):
        rows = rng.integers(len(scores), size=count)
        return ScoredAnswers(
            scores[rows], wrong[rows], doubt[rows], np.arange(count), np.ones(count), count, single=True
        )

    settings = [ErrorPlan(drawn(images // 2), ERROR).certify(drawn(images // 2)) for _ in range(TRIALS)]
    accepted = [scores >= each.threshold for each in settings]
    untrue = [wrong[rows].mean() > each.bound for rows, each in zip(accepted, settings, strict=True)]
    return np.mean([each.bound == ERROR for each in settings]), np.mean(untrue), np.mean(accepted)


def misses(class_scores, images):
    """The share of trials that certify something untrue of a class that is rare among the reserved images."""
    untrue = []
    for count in rng.binomial(images // 2, PREVALENCE, TRIALS):
        reserved = Positives(rng.choice(class_scores, count), np.arange(count), np.ones(count), single=True)
        threshold, bound = bound_misses(reserved, MISS, aimed=0)
        untrue.append(bound is not None and (class_scores <= threshold).mean() > bound)
    return np.mean(untrue)


def coverage(conformity, images):
    drawn = (rng.choice(conformity, images // 2) for _ in range(TRIALS))
    return np.mean([(-conformity <= conformal_threshold(-each, 1 - COVERAGE)).mean() for each in drawn])


def main(folder):
    print("| Outputs | Images | 2% certified | Error bound untrue | Answered | Miss bound untrue | LAC | APS |")
    for path in sorted(Path(folder).glob("*.npz")):
        saved = np.load(path)
        logits, truth = (
            torch.from_numpy(saved["predictions"]).clamp(min=1e-30).log(),
            torch.tensor(saved["ground_truth"]).long().flatten(),
        )
        logits /= best_temperature(logits, truth).temperature
        wrong = logits.argmax(1) != truth
        hardest = truth.bincount(wrong).argmax()
        inputs = Decider({}).accepting_all(torch.arange(logits.shape[1])[None] == hardest).read(Predictions(logits))
        columns = [column.double().numpy() for column in (inputs.score, wrong, 1 - inputs.confidence)]
        class_scores = inputs.class_score[truth == hardest, 0].double().numpy()
        true_class = [each(inputs.probs).gather(1, truth[:, None])[:, 0].numpy() for each in CONFORMITIES.values()]
        for images in (600, 10_000):
            figures = (
                *errors(*columns, images),
                misses(class_scores, images),
                *(coverage(each, images) for each in true_class),
            )
            print(f"| {path.stem} | {images:,} |", " | ".join(f"{figure:.1%}" for figure in figures), "|")


if __name__ == "__main__":
    main(sys.argv[1])
