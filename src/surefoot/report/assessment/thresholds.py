"""What the guard would answer, and how well, at other thresholds than its own."""

from dataclasses import dataclass

from surefoot.core.metric import Estimate
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD


@dataclass(frozen=True)
class ThresholdRow:
    threshold: float
    answered: Estimate
    outcome: Estimate  # of the accepted answers
    current: bool  # the guard that was saved has this threshold


@dataclass(frozen=True)
class Thresholds:
    setting: str  # the key that chooses a threshold
    share: str  # the guard's metric of how much it answers
    outcome: str  # the guard's metric of how good those answers are
    rows: list[ThresholdRow]  # the lowest threshold first; only the guard's own in a run of an earlier version

    @property
    def whole_images(self) -> bool:
        """Whether the guard accepts or refers an image as a whole, by the Dice that it expects."""
        return self.share == "images_answered"

    @property
    def current(self) -> ThresholdRow:
        return next(row for row in self.rows if row.current)


def guard_thresholds(findings: Findings) -> Thresholds | None:
    """None where the run has no guard."""
    if findings.guard is None:
        return None
    if findings.estimate("images_answered", GUARD).defined:
        setting, share, outcome = "task.min_expected_dice", "images_answered", "answered_dice"
        own = round(findings.estimate("min_expected_dice", GUARD).value, 6)  # it was kept as a float32
    else:
        setting, share, outcome = "guard.confidence", "answered", "answered_error"
        own = findings.guard.confidence
    measured = (name.partition(":") for name in findings.evaluations[GUARD, CLEAN].metrics)
    suffixes = {float(level): f":{level}" for kind, _, level in measured if kind == share and level} | {own: ""}
    rows = [
        ThresholdRow(
            level, findings.estimate(share + suffix, GUARD), findings.estimate(outcome + suffix, GUARD), not suffix
        )
        for level, suffix in sorted(suffixes.items())
    ]
    return Thresholds(setting, share, outcome, rows)
