"""The list of wrong labels against cleanlab's, on real saved outputs with 5% of the labels flipped at random.

    python benchmarks/label_errors.py FOLDER    # it holds .npz files of `predictions` and `ground_truth`

Precision is read at the recall that cleanlab's `find_label_issues` reaches. cleanlab's own ranking of all the labels,
by self-confidence, is read at that recall too. Ours is the order of label_errors.csv. Figures are means of 10 seeds.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from timing import best_seconds, show

from surefoot.core.metric import Layout
from surefoot.metrics.categorical import categorical_outcomes
from surefoot.metrics.intervals import resample
from surefoot.metrics.label_errors import LabelErrors

FLIPPED, SEEDS = 0.05, 10


def ours(probs, labels):
    """From the probabilities, as cleanlab starts. A run has the outcomes already."""
    rows, errors = torch.arange(len(labels)), LabelErrors(Layout(probs.shape[1], 1))
    errors.update(
        categorical_outcomes(torch.from_numpy(probs).log().clamp(min=-200), torch.from_numpy(labels), rows, rows)
    )
    return errors.compute(resample(1, len(labels))).details


def theirs(probs, labels):
    return find_label_issues(labels, probs, return_indices_ranked_by="self_confidence", n_jobs=1)


def precision(order, flipped, found):
    """Of the shortest start of a list that holds so many flipped labels; 0 if the list holds fewer."""
    hits = flipped[order].cumsum()
    return found / (np.searchsorted(hits, found) + 1) if hits[-1] >= found else 0


def compare(file):
    with np.load(file) as arrays:
        probs, truth = arrays["predictions"], arrays["ground_truth"].astype(np.int64).ravel()
    (count, classes), figures = probs.shape, []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        flipped = random.random(count) < FLIPPED
        labels = np.where(flipped, (truth + random.integers(1, classes, count)) % classes, truth)
        issues, details = theirs(probs, labels), ours(probs, labels)
        listed, probabilities = details["label_errors"][:, 0].long().numpy(), details["label_errors"][:, 3].numpy()
        found, ranked = flipped[issues].sum(), get_label_quality_scores(labels, probs).argsort(kind="stable")
        precisions = found / len(issues), precision(ranked, flipped, found), precision(listed, flipped, found)
        probable = probabilities > 0.5
        said = probabilities[probable].mean(), flipped[listed][probable].mean()
        figures.append([found / flipped.sum(), *precisions, details["label_noise"][0], *said])
    print(
        f"\n{file.stem}\n"
        "  at a recall of {:.1%}, precision: find_label_issues {:.1%}, self-confidence {:.1%}, ours {:.1%}\n"
        "  share estimated: {:.1%}; the labels above 0.5 claim {:.1%}, and {:.1%} are flipped".format(
            *np.mean(figures, 0)
        )
    )
    print(f"  share estimated with none flipped: {ours(probs, truth)['label_noise'][0]:.2%}")
    seconds = best_seconds(lambda: ours(probs, labels), lambda: theirs(probs, labels))
    show(f"label errors, {count:,} x {classes}", seconds[0], "cleanlab", seconds[1])


if __name__ == "__main__":
    for each in sorted(Path(sys.argv[1]).rglob("*.npz")):
        compare(each)
