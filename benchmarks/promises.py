"""How much a promise leaves answered on real classifier outputs, and how often it fails, with MAPIE beside it.

    python benchmarks/promises.py FOLDER [--trials N] [--runs N]

FOLDER holds .npz files of `predictions` (probabilities) and `ground_truth`. Each file stands for a whole population.
A trial draws its held-out images from it with replacement, so the true error at any threshold is known exactly.
A trial that certifies nothing counts as answering nothing.

The first table runs the test alone. The second runs `surefoot.score` with its defaults, on the first network whose name
has "wideresnet" in it, and applies the guard to the rows that were not drawn. The exit status is 1 if either misses a
target. The third follows the advice of runs that had too few images.
"""

import argparse
import contextlib
import io
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from mapie.risk_control import BinaryClassificationController

import surefoot
from surefoot.conformal.promises import ROUNDING, Positives, ScoredAnswers, bound_misses
from surefoot.conformal.quantiles import CONFORMITIES, conformal_threshold
from surefoot.conformal.ranked import certify_ranked
from surefoot.core.odds import top_log_odds

# By the number of held-out rows and the error: the least share that the WideResNet's guard should answer.
TARGETS = {(300, 0.05): 0.78, (1000, 0.05): 0.86, (1000, 0.02): 0.68}
MISS, COVERAGE, PREVALENCE = 0.05, 0.95, 0.02
TOO_FEW = ((100, 0.05), (300, 0.02), (300, 0.01))  # rows and errors that often fail
ADVICE = ("So many images are needed", "So many, but the level may be out of reach", "No threshold seems to reach it")
# MAPIE's own thresholds stop at a confidence of 0.99, so it also gets these, which reach into an overconfident model's.
FINER = 1 - np.geomspace(0.5, 1e-6, 20)


class Population:
    def __init__(self, path):
        saved = np.load(path)
        self.name, self.probs = path.stem, torch.from_numpy(saved["predictions"])
        self.truth = torch.tensor(saved["ground_truth"]).long().flatten()
        self.scores = top_log_odds(self.probs.clamp(min=1e-30).log()).double().numpy()
        self.wrong = (self.probs.argmax(1) != self.truth).double().numpy()

    def draws(self, trials, count):
        return np.random.default_rng(0).integers(len(self.truth), size=(trials, count))

    def at(self, thresholds):
        """The true share answered and the true error at each threshold on the score."""
        order = np.argsort(-self.scores)
        accepted = np.searchsorted(-self.scores[order], -np.asarray(thresholds), side="right")
        return accepted / len(order), np.append(0, self.wrong[order].cumsum())[accepted] / accepted.clip(min=1)

    def oracle(self, level):
        answered, error = self.at(self.scores)
        return answered[error <= level].max(initial=0)


def ours(population, count, level, trials):
    """The mean share answered, and the share of trials that certify something untrue, be it a weaker bound."""
    found = []
    for rows in population.draws(trials, count):
        wrong = population.wrong[rows]
        answers = ScoredAnswers(population.scores[rows], wrong, wrong, np.arange(count), np.ones(count), count, True)
        found.append(certify_ranked(answers, level, rounding=ROUNDING))
    thresholds, bounds = np.array(found).T
    answered, error = population.at(thresholds)
    return np.mean(answered * (bounds == level)), np.mean(error > bounds)


def mapie(population, count, level, trials, **options):
    """The mean share answered. The error among accepted answers is one less the precision of "the answer is right"."""
    confidence, thresholds = 1 / (1 + np.exp(-population.scores)), []
    for rows in population.draws(trials, count):
        controller = BinaryClassificationController(
            lambda values: np.column_stack([1 - values, values]), "precision", 1 - level, 0.95, **options
        )
        with warnings.catch_warnings(action="ignore"):  # it warns where it certifies nothing
            controller.calibrate(confidence[rows], 1 - population.wrong[rows].astype(int))
        thresholds.append(np.min(controller.valid_predict_params, initial=np.inf))
    return np.mean([(confidence >= each).mean() for each in thresholds])


def whole_runs(population, count, level, runs):
    """The means of the real share answered, the reported error, the real one, intervals that held, and failures."""
    rng, found = np.random.default_rng(0), []
    for _ in range(runs):
        drawn, fresh = torch.from_numpy(rng.permutation(len(population.truth))).tensor_split([count])
        results = surefoot.score(population.probs[drawn], population.truth[drawn], max_error=level)
        answers, (promise,) = results.guard(population.probs[fresh]), results.findings.guard.promises
        answered = answers.accepted.double().mean().item()
        error = (answers.label != population.truth[fresh])[answers.accepted].double().mean().item()
        said = [results.estimate(name, "guard") for name in ("answered", "answered_error")]
        covered = [each.low <= real <= each.high for each, real in zip(said, (answered, error), strict=True)]
        found.append([answered * promise.kept, said[1].value, error, np.mean(covered), error > promise.bound])
    return np.mean(found, 0)


def following_advice(population, count, level, runs):
    """For each run that fails: what it says of more images, and whether a run on so many new ones is then certified.

    Where it advises no more images, the second run gets 300 / level of them.
    """
    rng = np.random.default_rng(0)

    def promise_on(images):
        rows = torch.from_numpy(rng.integers(len(population.truth), size=images))
        # A little noise keeps rows that were drawn twice from counting as copies of one image.
        logits = population.probs[rows].clamp(min=1e-30).log()
        logits = logits + torch.from_numpy(rng.normal(0, 1e-3, logits.shape))
        options = {"kind": "logits", "methods": "vanilla+temperature", "max_error": level}
        with contextlib.redirect_stderr(io.StringIO()):
            return surefoot.score(logits, population.truth[rows], **options).findings.guard.promises[0]

    for promise in (promise_on(count) for _ in range(runs)):
        if not promise.kept:
            advice = ADVICE[2 if promise.needed is None else promise.may_be_out_of_reach]
            yield advice, promise_on(promise.needed or round(300 / level)).kept


def misses_and_sets(population, count, trials):
    """How often a bound on the hardest class's misses is untrue where it is rare; and each kind of set's coverage."""
    rng, untrue = np.random.default_rng(0), []
    hardest = population.truth.bincount(torch.from_numpy(population.wrong)).argmax()
    scores = population.probs[population.truth == hardest, hardest].double().logit().clamp(-1e3, 1e3).numpy()
    for positives in rng.binomial(count, PREVALENCE, trials):
        tested = Positives(rng.choice(scores, positives), np.arange(positives), np.ones(positives), single=True)
        threshold, bound = bound_misses(tested, MISS, tested.aim(0))
        untrue.append(bound is not None and (scores <= threshold).mean() > bound)
    yield np.mean(untrue)
    for conformity in CONFORMITIES.values():
        values = -conformity(population.probs).gather(1, population.truth[:, None])[:, 0].numpy()
        limits = [conformal_threshold(values[rows], 1 - COVERAGE) for rows in population.draws(trials, count)]
        yield np.searchsorted(np.sort(values), limits, side="right").mean() / len(values)


def show(*words, figures):
    print("|", " | ".join([*words, *(f"{figure:.1%}" for figure in figures)]), "|", flush=True)


def main(folder, trials, runs):
    populations, missed = [Population(path) for path in sorted(Path(folder).glob("*.npz"))], False
    main_one = next(each for each in populations if "wideresnet" in each.name)
    print("| Outputs | Rows | Error | Answered | Untrue | MAPIE | MAPIE, finer thresholds | Oracle |")
    for population in populations:
        for (count, level), target in TARGETS.items():
            answered, untrue = ours(population, count, level, trials)
            peers = [
                mapie(population, count, level, trials // 10, **each) for each in ({}, {"list_predict_params": FINER})
            ]
            show(
                population.name,
                f"{count:,}",
                f"{level:.0%}",
                figures=[answered, untrue, *peers, population.oracle(level)],
            )
            missed |= untrue > 0.05 or (population is main_one and answered < target)
    print("\n| Rows | Error | Answered | Reported error | Real error | Intervals that held | Untrue |")
    for (count, level), target in TARGETS.items() if runs else ():
        show(f"{count:,}", f"{level:.0%}", figures=(figures := whole_runs(main_one, count, level, runs)))
        missed |= figures[0] < target
    print("\n| The verdict | Runs | Certified with those images |")
    followed = [
        each
        for population in populations
        for count, level in TOO_FEW
        for each in following_advice(population, count, level, runs // 10)
    ]
    for advice in ADVICE if followed else ():
        kept = [is_kept for said, is_kept in followed if said == advice]
        show(advice, str(len(kept)), figures=[np.mean(kept)])
    print("\n| Outputs | Rows | Miss bound untrue | LAC coverage | APS coverage |")
    for population in populations:
        for count in (600, 10_000):
            show(population.name, f"{count:,}", figures=misses_and_sets(population, count, trials))
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--trials", type=int, default=1000, help="of the test alone; MAPIE gets a tenth as many")
    parser.add_argument("--runs", type=int, default=200, help="of surefoot.score")
    arguments = parser.parse_args()
    logging.getLogger("surefoot").setLevel(logging.ERROR)
    sys.exit(int(main(arguments.folder, arguments.trials, arguments.runs)))
