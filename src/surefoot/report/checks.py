"""Conditions on a run's figures, such as `ece>0.05`, by which a user's CI turns a model down."""

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from surefoot.core.errors import InputError, unknown_name
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.engine.guard_info import GUARD
from surefoot.report.glossary import GLOSSARY

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_NOT_PROMISED = "not-promised"
_FORM = re.compile(
    r"(?:(?!missed:|false_)(?P<method>[\w+-]+):)?\s*(?P<metric>\w+)(?P<subject>:[^<>@]+?)?\s*(?:@(?P<place>[^<>]+?))?"
    r"\s*(?P<sign>[<>]=?)\s*(?P<bound>-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(?P<percent>%?)"
)


@dataclass(frozen=True)
class Check:
    text: str
    method: str  # empty for the run's first, or for the guard where the metric is its own
    metric: str
    place: str  # a shift or an out-of-distribution set; empty for the clean test set
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """`[METHOD:]METRIC[:CLASS][@SHIFT or SET]`, a comparison, and a number; or `not-promised`."""
        if text.strip() == _NOT_PROMISED:
            return cls(text, GUARD, _NOT_PROMISED, "", "", 0)
        if not (found := _FORM.fullmatch(text.strip())):
            raise InputError(
                f"--fail-if takes a condition in quotes, such as 'ece>0.05' or 'accuracy@noise<80%', not '{text}'."
            )
        metric = found["metric"].lower()
        bound = float(found["bound"]) / (100 if found["percent"] else 1)
        if metric not in GLOSSARY:
            raise unknown_name("metric", metric, GLOSSARY)
        if GLOSSARY[metric].form == "percent" and bound > 1:
            raise InputError(f"--fail-if '{text}': {metric} is a fraction. Write {bound / 100:g} or {bound:g}%.")
        metric += found["subject"] or ""
        return cls(text, (found["method"] or "").lower(), metric, found["place"] or "", found["sign"], bound)

    def failures(self, findings: Findings) -> Iterator[str]:
        """A line for each figure that meets the condition. An undefined one fails too: it shows nothing to be safe."""
        if self.metric == _NOT_PROMISED:
            if not (promises := findings.guard.promises if findings.guard else ()):
                yield f"{self.text}: no promise was asked for. Give --max-error or --max-miss"
            unkept = (each.at_most(each.asked) for each in promises if not each.kept)
            yield from (f"{self.text}: it cannot be promised that {claim}" for claim in unkept)
            return
        method = self.method or (GUARD if findings.estimate(self.metric, GUARD).defined else findings.baseline)
        if method not in (known := dict.fromkeys(name for name, _ in findings.evaluations)):
            raise unknown_name("method of this run", method, known)
        for condition in self._conditions(findings):
            value = findings.estimate(self.metric, method, condition).value
            if math.isnan(value) or _COMPARISONS[self.sign](value, self.bound):
                figure = "undefined" if math.isnan(value) else f"{value:.4g}"
                yield f"{self.text}: {self.metric} of {method} is {figure} {_spelt(condition)}"

    def _conditions(self, findings: Findings) -> list[Condition]:
        places = {name: [Condition(name)] for name in findings.ood}
        places |= {sweep.shift: sweep.conditions for sweep in findings.sweeps}
        if not self.place:
            return [*map(Condition, findings.ood)] if self.metric.startswith("ood_") and findings.ood else [CLEAN]
        if self.place not in places:
            raise unknown_name("shift or set of this run", self.place, [*places] or ["none"])
        return places[self.place]


def _spelt(condition: Condition) -> str:
    if condition.shift != CLEAN.shift:
        return f"under {condition.shift} {condition.strength:g}"
    return "on the clean test set" if condition == CLEAN else f"against {condition.dataset}"
