"""The geometry of every chart in a report. The `svg` macro in templates/charts.html draws it.

Paths lie in a square of side 1000, which stretches to fit the page. Text is placed in per cent, so it keeps its size.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from surefoot.report.html.entries import ListedMethod
from surefoot.report.words import wording

XY = tuple[float, float]
Span = tuple[float, float, float]  # x, low, high


@dataclass(frozen=True)
class Axis:
    """The range of one axis, and its ticks as pairs of a place and a text."""

    label: str
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]

    @classmethod
    def over(cls, label: str, values: Iterable[float], percent: bool = False) -> "Axis":
        """Make the narrowest axis that holds the values and ends on round numbers, with about five ticks."""
        finite = [value for value in values if math.isfinite(value)] or [0, 1]
        low, high = min(finite), max(finite)
        reach = high - low if high - low > 1e-6 else 0.05
        power = 10.0 ** math.floor(math.log10(reach / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= reach * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        if first == last:
            first, last = (first - 1, last) if first > 0 else (first, last + 1)
        places = [index * step for index in range(first, last + 1)]
        ticks = tuple((place, wording.percent(place) if percent else f"{place:,.12g}") for place in places)
        return cls(label, places[0], places[-1], ticks)

    def share(self, value: float) -> float:
        """Give a value's place along the axis, from 0 to 1."""
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True)
class Role:
    """Names and colours a line that stands for something other than a method, such as a kind of input."""

    key: str  # its CSS class
    label: str
    prominent: bool = True


@dataclass(frozen=True)
class Series:
    """All that is drawn in one colour. Points that are not finite are left out."""

    entry: ListedMethod | Role
    line: Sequence[XY] = ()
    dots: Sequence[XY] = ()
    faint_dots: Sequence[XY] = ()
    band: Sequence[Span] = ()
    whiskers: Sequence[Span] = ()
    bars: Sequence[tuple[float, float, float]] = ()  # left, right, height
    area: Sequence[XY] = ()  # the corners of a shaded shape


@dataclass(frozen=True)
class Chart:
    """A chart. Its methods turn values into SVG positions and paths."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    note: str = ""
    diagonal: bool = False
    remarks: Sequence[tuple[float, float, str]] = ()
    upright: float | None = None  # where a dotted line crosses the x axis

    def across(self, x: float) -> str:
        return f"{self.x.share(x):.1%}"

    def down(self, y: float) -> str:
        return f"{1 - self.y.share(y):.1%}"

    def line(self, points: Iterable[XY]) -> str:
        places = self._places(points)
        return "M" + " ".join(places) if places else ""

    def dots(self, points: Iterable[XY]) -> str:
        return "".join(f"M{place}h.1" for place in self._places(points))

    def band(self, spans: Sequence[Span]) -> str:
        return self.line([(x, low) for x, low, _ in spans] + [(x, high) for x, _, high in reversed(spans)])

    def whiskers(self, spans: Iterable[Span]) -> str:
        return "".join(self.line([(x, low), (x, high)]) for x, low, high in spans)

    def bars(self, bars: Iterable[tuple[float, float, float]]) -> str:
        return "".join(self.line([(left, 0), (left, y), (right, y), (right, 0)]) for left, right, y in bars)

    def _places(self, points: Iterable[XY]) -> list[str]:
        finite = (point for point in points if math.isfinite(point[0] + point[1]))
        return [f"{1000 * self.x.share(x):.0f},{1000 - 1000 * self.y.share(y):.0f}" for x, y in finite]
