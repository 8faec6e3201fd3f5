"""The table of other thresholds, in words."""

from dataclasses import dataclass

from surefoot.engine.findings import Findings
from surefoot.report.assessment.commands import Change
from surefoot.report.assessment.thresholds import ThresholdRow, Thresholds
from surefoot.report.glossary import SHARE, metric
from surefoot.report.words.wording import percent


@dataclass(frozen=True)
class ThresholdTable:
    columns: tuple[str, str, str]
    rows: tuple[tuple[str, str, str], ...]
    current: int  # the row of the guard that was saved
    note: str  # how to choose another, which leads up to the option
    option: str

    def __str__(self) -> str:
        rows = [self.columns, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        lines[self.current + 1] += "  <- this guard"
        return "\n".join(["Other thresholds:", *(f"  {line}" for line in (*lines, f"{self.note} {self.option}"))])


def threshold_table(findings: Findings, thresholds: Thresholds) -> ThresholdTable | None:
    """None where no other threshold would make a difference."""
    outcome = metric(thresholds.outcome)

    def figures(row: ThresholdRow) -> tuple[str, str]:
        return SHARE.show(row.answered.value), outcome.show(row.outcome.value)

    rows = [row for row in thresholds.rows if row.answered.defined]
    if len(set(map(figures, rows))) < 2 or not thresholds.current.answered.defined:
        return None
    # Of several thresholds that come to the same, one row is enough.
    distinct = {figures(row): row for row in reversed(rows)} | {figures(thresholds.current): thresholds.current}
    rows = sorted(distinct.values(), key=lambda row: row.threshold)
    if thresholds.whole_images:
        columns = "Least expected Dice", "Images accepted", "Their mean Dice"
        levels = [f"{row.threshold:g}" for row in rows]
    else:
        columns = "Least confidence", f"{findings.profile.units.capitalize()} accepted", "Wrong among them"
        levels = [percent(row.threshold) if row.threshold else "any" for row in rows]
    current = rows.index(thresholds.current)
    example = rows[current + 1 if current + 1 < len(rows) and rows[current + 1].answered.value else current - 1]
    change = Change.setting(thresholds.setting, example.threshold).spelt_for(findings)
    note = "To choose another, repeat this run with an option such as"
    if not thresholds.whole_images and findings.guard and any(not each.subject for each in findings.guard.promises):
        note = f"Each row also applies the threshold that the promise needs. {note}"
    cells = tuple((level, *figures(row)) for level, row in zip(levels, rows, strict=True))
    return ThresholdTable(columns, cells, current, note, change)
