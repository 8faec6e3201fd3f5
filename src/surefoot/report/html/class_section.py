"""The table of classes that follows the verdict."""

import math
from dataclasses import dataclass

from surefoot.engine.findings import Findings
from surefoot.report import guard_classes
from surefoot.report.assessment.classes import ClassResult, member_units
from surefoot.report.assessment.fitness import Fitness

_MOST_ROWS = 20


@dataclass(frozen=True)
class ClassRow:
    result: ClassResult
    answered: float  # by the guard
    wrong_of_answered: float


@dataclass(frozen=True)
class ClassSection:
    units: str
    rows: list[ClassRow]  # the lowest recall first
    hidden: int  # further classes, which are only in the CSV file
    marks: dict[str, str]  # the words that stand beside a class's name in every table


def class_section(findings: Findings, fitness: Fitness) -> ClassSection:
    guarded = {row["class"]: row for table in guard_classes.tables(findings) for row in table.records()}

    def row(result: ClassResult) -> ClassRow:
        cells = (guarded.get(result.name, {}).get(column) for column in ("answered", "wrong_of_answered"))
        return ClassRow(result, *(math.nan if cell is None else cell for cell in cells))

    marks = {each.name: "almost never found" if each.recall.value else "never found" for each in fitness.never_found}
    shown = [each for place, each in enumerate(fitness.classes) if place < _MOST_ROWS or each.name in marks]
    return ClassSection(member_units(findings), list(map(row, shown)), len(fitness.classes) - len(shown), marks)
