"""The pieces that sentences about a run are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True)
class Point:
    label: str
    text: str
    items: tuple[str, ...] = ()  # a list that follows the text
    tone: Tone = "plain"
    lead: str = ""  # a few words to stress, before the text
    evidence: tuple[str, ...] = ()  # the report folds it away, and the terminal leaves it out

    def __str__(self) -> str:
        opening = " ".join(filter(None, (f"{self.label}:", self.lead, self.text)))
        return "\n".join([opening, *(f"  - {item}" for item in (*self.items, *self.evidence))])


def listed(words: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def percent(setting: float) -> str:
    """Unrounded, as a setting or a tick is given: 2%, 0.25%."""
    return f"{setting * 100:g}%"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{1 if seconds * scale < 10 else 0}f} {unit}"
