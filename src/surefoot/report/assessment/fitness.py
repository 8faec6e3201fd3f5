"""Decides whether the model is fit for use, against guessing, against the commonest answer, and by class."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from surefoot.engine.findings import CLEAN, Findings
from surefoot.models.preprocess_check import WRONG_PREPROCESSING
from surefoot.report.assessment.classes import FEW_CLASSES, ClassResult, Weakest, class_results, never_found, weakest

ENOUGH_GROUPS = 30  # Sound intervals need this many independent images or groups.
_WEAK_RECALL, _RECALL_WITH_OFFSET = 0.5, 0.6
_TELLS_APART = 0.65  # a ROC area, which with the best threshold gives about the accuracy that counts as near chance

State = Literal[
    "wrong_preprocessing",
    "wrong_class_order",
    "guessing",
    "no_better_than_commonest",
    "never_finds_class",
    "weak_class",
    "no_fault_found",
]


@dataclass(frozen=True)
class Commonest:
    """The answer that is most often right, and how always giving it would do."""

    name: str
    accuracy: float
    beaten: bool  # the model's accuracy is measurably higher


@dataclass(frozen=True)
class Fitness:
    """Whether the model's answers are of use, with the evidence."""

    state: State  # the gravest that applies
    commonest: Commonest | None
    classes: list[ClassResult]  # the lowest recall first
    never_found: list[ClassResult]
    weakest: Weakest | None
    swaps: list[tuple[str, str]]  # each is a true class, and the answer that the model mostly gives for it

    @property
    def seems_misloaded(self) -> bool:
        return self.state in ("wrong_preprocessing", "wrong_class_order", "guessing")

    @property
    def is_useless(self) -> bool:
        return self.seems_misloaded or self.state == "no_better_than_commonest"


def assess_fitness(findings: Findings) -> Fitness:
    classes = class_results(findings)
    commonest, unfound, worst = (
        _commonest(findings, classes),
        never_found(findings, classes),
        weakest(findings, classes),
    )
    swaps = _swaps(findings)
    state: State = "no_fault_found"
    if any(warning.startswith(WRONG_PREPROCESSING) for warning in findings.warnings):
        state = "wrong_preprocessing"
    elif len(swaps) >= 2:
        state = "wrong_class_order"
    elif is_near_chance(findings):
        state = "guessing"
    elif commonest and not commonest.beaten and _finds_only(commonest, classes):
        state = "no_better_than_commonest"
    elif unfound:
        state = "never_finds_class"
    elif worst and worst.stands_out and worst.result.recall.value < _WEAK_RECALL and len(classes) <= FEW_CLASSES:
        state = "weak_class"
    return Fitness(state, commonest, classes, unfound, worst, swaps if len(swaps) >= 2 else [])


def _commonest(findings: Findings, classes: list[ClassResult]) -> Commonest | None:
    """Find the commonest class. It is None if the test set has one class, or if the model may give no answer."""
    if findings.profile.selective or len(classes) < 2:
        return None
    largest = max(classes, key=lambda result: result.support)
    share, accuracy = largest.support / sum(result.support for result in classes), findings.estimate("accuracy")
    return Commonest(largest.name, share, (accuracy.value if math.isnan(accuracy.low) else accuracy.low) > share)


def _finds_only(commonest: Commonest, classes: list[ClassResult]) -> bool:
    """Whether the model finds next to nothing of the other classes.

    A model that finds a rare class at the price of false alarms is useful, though its accuracy does not show it.
    """
    others = [result for result in classes if result.name != commonest.name]
    found = sum(result.support * result.recall.value for result in others)
    return found < 0.05 * sum(result.support for result in others)


def is_near_chance(findings: Findings) -> bool:
    """Whether the model does little or no better than guessing."""
    chance = findings.profile.chance
    if chance is None:
        return False
    if len(findings.classes) == 2 and findings.estimate("class_auroc").low > _TELLS_APART:
        return False  # it tells the two classes apart, and only its threshold is off
    margin = max(0.02, min(chance / 2, (1 - chance) / 5)) if chance else 0.05
    return findings.estimate(findings.profile.telltale or findings.profile.quality).value <= chance + margin


def needs_only_an_offset(findings: Findings, unfound: ClassResult) -> bool:
    """Whether a model of two classes tells them apart so well that the right threshold would find most of this one.

    That is estimated from the ROC area and the class's share, as if the scores were normal within each class.
    """
    area, share = findings.estimate("class_auroc").low, unfound.support / findings.images["test"]
    if len(findings.classes) != 2 or not area > _TELLS_APART or not 0 < share < 1:
        return False
    distance = math.sqrt(2) * NormalDist().inv_cdf(min(area, 1 - 1e-9))
    return NormalDist().cdf(distance / 2 + math.log(share / (1 - share)) / distance) > _RECALL_WITH_OFFSET


def _swaps(findings: Findings) -> list[tuple[str, str]]:
    """Find classes that seem to be in the wrong order. That fault can leave the accuracy far above chance."""
    clean = findings.evaluations.get((findings.baseline, CLEAN))
    if clean is None or (confusion := clean.details.get("confusion")) is None:
        return []
    cells = {(truth, answer): count for truth, answer, count in confusion.tolist()}
    members, answers = Counter[int](), Counter[int]()
    for (truth, answer), count in cells.items():
        members[truth] += count
        answers[answer] += count
    return [
        (findings.classes[truth], findings.classes[answer])
        for (truth, answer), count in cells.items()
        # The cell holds most of the class, by two standard errors. It also holds most of that answer, which rules
        # out an answer that the model gives for everything.
        if count > members[truth] / 2 + math.sqrt(members[truth]) and count > answers[answer] / 2
        if cells.get((answer, answer), 0) < members[answer] / 2
    ]
