"""What the guard would answer, and how well, at other thresholds than its own."""

from dataclasses import dataclass

from surefoot.core.metric import Estimate
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD


@dataclass(frozen=True)
class ThresholdRow:
    """How the guard would do at one threshold."""

    threshold: float
    answered: Estimate
    outcome: Estimate  # the error, or the Dice, of the accepted answers
    current: bool  # the guard that was saved has this threshold


@dataclass(frozen=True)
class ThresholdOptions:
    """The thresholds at which the guard was measured."""

    setting: str  # the key that chooses a threshold
    share: str  # the guard's metric of how much it answers
    outcome: str  # the guard's metric of how good those answers are
    rows: list[ThresholdRow]  # The lowest comes first. A run of an earlier version has only the guard's own.
    has_promise: bool  # A promise on the error sets a further threshold on the same answers.

    @property
    def whole_images(self) -> bool:
        """Whether the guard accepts or refers an image as a whole, by the quality that it expects."""
        return self.share == "images_answered"

    @property
    def current(self) -> ThresholdRow:
        return next(row for row in self.rows if row.current)

    @property
    def accepts_all(self) -> bool:
        """Whether the saved guard accepts 100.0%, as that is printed."""
        return self.current.answered.value >= 0.9995


def guard_thresholds(findings: Findings) -> ThresholdOptions | None:
    """Collect them from the guard's metrics. The result is None if the run has no guard."""
    if findings.guard is None:
        return None
    images, has_dice = findings.guard.whole_images, findings.estimate("dice").defined
    # A detector's boxes are of use one by one, so its verdict is about images only if the user said when one is right.
    if images and (images.stated or has_dice):
        setting, share, own = "guard.min_quality", "images_answered", images.least
        outcome = "image_error" if images.stated else "answered_dice"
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
    on_errors = (promise.metric for promise in findings.guard.promises if not promise.subject)
    if has_promise := outcome in on_errors:
        rows = _within_promise(rows, findings.guard.by_score and share == "answered")
    return ThresholdOptions(setting, share, outcome, rows, has_promise)


def _within_promise(rows: list[ThresholdRow], by_score: bool) -> list[ThresholdRow]:
    """Leave out the rows that no run with this promise on the error could give.

    The other rows were measured without the promise's own threshold. If that is a threshold on the confidence, a
    stricter row is the same with it. If it is on another score, no row is.
    """
    own = next(row for row in rows if row.current)
    if by_score:
        return [own]
    # Below a minimum that the user set, a row is the most that the guard could accept.
    return [row for row in rows if row.threshold <= own.threshold or row.answered.value <= own.answered.value]
