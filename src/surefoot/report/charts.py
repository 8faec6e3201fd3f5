"""The geometry of a line chart. The `chart` macro turns it into SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from surefoot.report.entries import Entry

XY = tuple[float, float]
Span = tuple[float, float, float]  # x, low, high


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]

    @classmethod
    def over(cls, label: str, values: Iterable[float], percent: bool = False) -> "Axis":
        """The narrowest axis that holds the values and ends on round numbers, with about five ticks."""
        finite = [value for value in values if math.isfinite(value)] or [0, 1]
        low, high = min(finite), max(finite)
        reach = high - low if high - low > 1e-6 else 0.05
        power = 10.0 ** math.floor(math.log10(reach / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= reach * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        if first == last:
            first, last = (first - 1, last) if first > 0 else (first, last + 1)
        places = [index * step for index in range(first, last + 1)]
        ticks = tuple((place, f"{place * 100:g}%" if percent else f"{place:,g}") for place in places)
        return cls(label, places[0], places[-1], ticks)

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True)
class Series:
    """All that is drawn in one entry's colour. Points that are not finite are left out."""

    entry: Entry
    line: Sequence[XY] = ()
    dots: Sequence[XY] = ()
    faint_dots: Sequence[XY] = ()
    band: Sequence[Span] = ()
    whiskers: Sequence[Span] = ()
    bars: Sequence[tuple[float, float, float]] = ()  # left, right, height


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    note: str = ""
    diagonal: bool = False
    remarks: Sequence[tuple[float, float, str]] = ()
    width: int = 300
    height: int = 230

    left, top = 46, 8

    @property
    def right(self) -> int:
        return self.width - 16

    @property
    def bottom(self) -> int:
        return self.height - (38 if self.x.label else 22 if self.x.ticks else 6)

    def across(self, x: float) -> float:
        return round(self.left + self.x.share(x) * (self.right - self.left), 1)

    def down(self, y: float) -> float:
        return round(self.bottom - self.y.share(y) * (self.bottom - self.top), 1)

    def line(self, points: Iterable[XY]) -> str:
        places = self._places(points)
        return "M" + " ".join(places) if places else ""

    def dots(self, points: Iterable[XY]) -> str:
        return "".join(f"M{place}h0" for place in self._places(points))

    def band(self, spans: Sequence[Span]) -> str:
        return self.line([(x, low) for x, low, _ in spans] + [(x, high) for x, _, high in reversed(spans)])

    def whiskers(self, spans: Iterable[Span]) -> str:
        return "".join(self.line([(x, low), (x, high)]) for x, low, high in spans)

    def bars(self, bars: Iterable[tuple[float, float, float]]) -> str:
        return "".join(self.line([(left, 0), (left, y), (right, y), (right, 0)]) for left, right, y in bars)

    def _places(self, points: Iterable[XY]) -> list[str]:
        finite = (point for point in points if math.isfinite(point[0] + point[1]))
        return [f"{self.across(x):g},{self.down(y):g}" for x, y in finite]
