"""Helpers for writing sentences about a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.core.errors import some
from surefoot.core.exhibits import plain_name
from surefoot.core.metric import MetricInfo
from surefoot.engine.findings import Findings
from surefoot.report.glossary import metric

Tone = Literal["good", "bad", "plain"]

# The verdict's words for the metrics whose usual names are abbreviations.
_PLAIN = {
    "ece": "calibration error",
    "foreground_ece": "calibration error on the foreground",
    "nll": "log loss",
    "hit_nll": "log loss",
    "auroc": "separation of right answers from wrong ones",
    "ood_auroc": "separation of unknown inputs from familiar ones",
    "miou": "overlap with the truth (mIoU)",
    "foreground_iou": "overlap with the true foreground",
    "map": "average precision (mAP)",
    "mask_map": "average precision of the masks (mask mAP)",
}


@dataclass(frozen=True)
class Point:
    """One labelled paragraph of the verdict."""

    label: str
    text: str
    items: tuple[str, ...] = ()  # a list that follows the text
    tone: Tone = "plain"
    lead: str = ""  # a few words to stress, before the text
    evidence: tuple[str, ...] = ()  # the report folds it away, and the terminal leaves it out

    def __str__(self) -> str:
        """Give the paragraph without its evidence."""
        opening = sentences(self.label if self.label.endswith("?") else f"{self.label}:", self.lead, self.text)
        return "\n".join([opening, *(f"  - {item}" for item in self.items)])


def plain(name: str) -> MetricInfo:
    """Look up a metric, and give it the plain name that the verdict uses."""
    return replace(metric(name), phrase=_PLAIN[name]) if name in _PLAIN else metric(name)


def subject(findings: Findings) -> str:
    """Name what the run judges. That is "your model", unless the user left it out of the methods."""
    name = plain_name(findings.baseline)
    return name if name.startswith("your") else f"your model ({name})"


def sentences(*parts: str) -> str:
    """Join the parts that are not empty into one paragraph."""
    return " ".join(filter(None, parts))


def capital(words: str) -> str:
    letters = 2 if words.startswith("mc-") else 1  # as in MC dropout
    return words[:letters].upper() + words[letters:]


def quoted(names: Sequence[str], most: int = 6, joint: str = "and") -> str:
    """List names of classes or sets, each in quotation marks."""
    marked = [f"“{name}”" for name in names]
    return listed(marked, joint) if len(marked) <= most else some(marked, most)


def points(share: float) -> str:
    """Format a difference between two shares."""
    return f"{share * 100:.1f} points"


def listed(words: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def singular(plural: str) -> str:
    return plural.removesuffix("es" if plural.endswith("xes") else "s")


def percent(setting: float) -> str:
    """Format a setting or a tick without rounding it, as in 2% or 0.25%."""
    return f"{setting * 100:g}%"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{1 if seconds * scale < 10 else 0}f} {unit}"
