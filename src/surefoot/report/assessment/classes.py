"""How the model and its guard do on each class, and which classes are missed by more than chance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.core.exhibits import CLASS_TABLE, Table
from surefoot.core.metric import Estimate
from surefoot.data.splits import block_count
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD

FEW_CLASSES = 30  # With up to this many classes, each one is taken to matter by itself.
_ENOUGH_MEMBERS = 20  # From this size, a class's recall is worth quoting even if it is like the others'.
ALMOST_NEVER = 0.05  # A class with a lower recall is almost never found.


@dataclass(frozen=True)
class ClassResult:
    """How the model, or its guard, does on one class."""

    name: str
    support: int  # its images, pixels or objects in the test set
    trials: float  # how many independent observations those are worth
    recall: Estimate
    precision: float = math.nan
    iou: Estimate | None = None  # of its masks
    average_precision: float = math.nan  # of its boxes, including those whose scores are too low to count

    @property
    def missed(self) -> float:
        return 1 - self.recall.value


@dataclass(frozen=True)
class Weakest:
    """The class that is missed most."""

    result: ClassResult
    stands_out: bool  # its recall is measurably below that of the other classes


def class_table(findings: Findings) -> Table | None:
    return next((table for table in findings.tables if table.name == CLASS_TABLE), None)


def member_units(findings: Findings) -> str:
    """Name what a class's members are: images, pixels or objects."""
    table = class_table(findings)
    return findings.profile.units if table is None or table.columns[1] == "support" else table.columns[1]


def class_results(findings: Findings) -> list[ClassResult]:
    """List the model's results on each class that the test set holds, starting with the lowest recall."""
    if (table := class_table(findings)) is None:
        return []
    holding, results = _groups_holding(findings), []
    for row in table.records():
        name, support = row["class"], int(row[table.columns[1]])
        if not support:
            continue
        if "recall" not in row:  # a detector's run that an earlier version saved
            row["recall"] = row["boxes"] * (row["precision"] or 0) / support
        trials = min(support, holding.get(name, findings.groups))
        iou = _estimate(row, "iou") if "iou" in row else None
        ap_column = "ap" if "ap" in row else f"{findings.profile.quality}50"  # map50 or mask_map50, for a detector
        precision, average_precision = (_estimate(row, column).value for column in ("precision", ap_column))
        results.append(ClassResult(name, support, trials, _estimate(row, "recall"), precision, iou, average_precision))
    return sorted(results, key=lambda result: (result.recall.value, -result.support))


def _groups_holding(findings: Findings) -> dict[str, float]:
    """Count the independent groups that hold each class. It is empty where each member is a group of its own."""
    clean = findings.evaluations.get((findings.baseline, CLEAN))
    counts, blocks = clean.details.get("class_blocks") if clean else None, block_count(findings.groups)
    if counts is None or (findings.profile.units == "images" and findings.groups == findings.images["test"]):
        return {}
    if findings.groups > blocks:  # So many groups, dealt at random, would be expected to fill those blocks.
        counts = ((-counts / blocks).log1p() / math.log1p(-1 / blocks)).clamp(max=findings.groups)
    return dict(zip(findings.classes, counts.tolist(), strict=True))


def _estimate(row: dict[str, Any], column: str) -> Estimate:
    cells = (row.get(name) for name in (column, f"{column}_low", f"{column}_high"))
    value, low, high = (math.nan if cell is None else cell for cell in cells)
    return Estimate(value, low, high)


def guard_results(findings: Findings) -> list[ClassResult]:
    """List the same results with the guard in place. A member that the guard refers is not missed."""
    results = class_results(findings)
    evaluation = findings.evaluations.get((GUARD, CLEAN))
    whole, lost = ("members", "missed") if findings.profile.selective else ("all", "wrong")
    if evaluation is None or lost not in evaluation.details:
        return results  # The guard cannot refer an object that has no box.
    sums = zip(evaluation.details[whole].tolist(), evaluation.details[lost].tolist(), strict=True)
    by_name = dict(zip(findings.classes, sums, strict=True))
    guarded = []
    for result in results:
        members, wrong = by_name[result.name]
        if members:
            support = min(result.support, math.ceil(members))
            guarded.append(
                ClassResult(result.name, support, min(result.trials, support), Estimate(1 - wrong / members))
            )
    return sorted(guarded, key=lambda result: (result.recall.value, -result.support))


def is_found_by_guard(findings: Findings, name: str) -> bool:
    """Whether a classifier's guard gives most of a class the right label. Its calibrator may change the model's."""
    evaluation = findings.evaluations.get((GUARD, CLEAN))
    if evaluation is None or "right" not in evaluation.details or findings.profile.units != "images":
        return False
    right, members = (evaluation.details[each][findings.classes.index(name)] for each in ("right", "all"))
    return bool(right > members / 2)


def never_found(findings: Findings, results: Sequence[ClassResult]) -> list[ClassResult]:
    """List the classes that are never or almost never found, except where bad luck would explain that."""

    def is_large(result: ClassResult) -> bool:  # the images of one patient may well all be missed together
        return (result.trials if findings.profile.units == "images" else result.support) >= _ENOUGH_MEMBERS

    return [
        result
        for result, stands_out in zip(results, _stand_out(results), strict=True)
        if result.recall.value < ALMOST_NEVER
        if stands_out or (len(results) <= FEW_CLASSES and is_large(result))
    ]


def weakest(findings: Findings, results: Sequence[ClassResult]) -> Weakest | None:
    """Find the class with the lowest recall, other than a background. It is None if there are too few images."""
    number = findings.profile.background
    background = None if number is None else findings.classes[number]
    candidates = [each for each in map(Weakest, results, _stand_out(results)) if each.result.name != background]
    # A small class may come lowest by luck, and must not hide one that is measurably weak.
    if measurably_weak := next((each for each in candidates if each.stands_out), None):
        return measurably_weak
    return next((each for each in candidates if each.result.support >= _ENOUGH_MEMBERS), None)


def _stand_out(results: Sequence[ClassResult]) -> Iterator[bool]:
    """For each class, whether its recall is measurably below that of all the others."""
    trials = sum(result.trials for result in results)
    found = sum(result.trials * result.recall.value for result in results)
    for result in results:
        # Laplace's rule keeps the other classes' recall away from 100%, where a single miss would be proof.
        others = (found - result.trials * result.recall.value + 1) / (trials - result.trials + 2)
        yield _chance_of_so_few(result, others) * len(results) < 0.05  # Bonferroni's correction


def _chance_of_so_few(result: ClassResult, recall: float) -> float:
    """Chernoff's bound on the chance that a class with this true recall does as badly as this one did."""
    seen = result.recall.value
    if seen >= recall:
        return 1
    divergence = (1 - seen) * math.log((1 - seen) / (1 - recall)) + (seen * math.log(seen / recall) if seen > 0 else 0)
    return math.exp(-result.trials * divergence)
