"""Conditions on a run's figures, such as `ece>0.05`, by which a user's CI turns a model down."""

import math
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from surefoot.core.errors import InputError, unknown_name
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.engine.progress import Plan
from surefoot.guard.info import GUARD, OTHER_THRESHOLDS, Promise
from surefoot.report.glossary import GLOSSARY

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_NOT_PROMISED = "not-promised"
_OF_MAX_MISS = ("missed", "false_alarms", "false_boxes")  # metrics that exist only for a class of --max-miss
_FORM = re.compile(
    r"(?:(?!missed:|false_)(?P<method>[\w+-]+):)?\s*(?P<metric>\w[\w-]*)(?P<subject>:[^<>@]+?)?"
    r"\s*(?:@(?P<place>[^<>]+?))?"
    r"\s*(?P<sign>[<>]=?)\s*(?P<bound>-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(?P<percent>%?)"
)


@dataclass(frozen=True)
class Check:
    """One condition of --fail-if."""

    text: str
    method: str  # empty for the run's first, or for the guard where the metric is its own
    metric: str
    place: str  # a shift or an out-of-distribution set; empty for the clean test set
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str, measured: Collection[str] = ()) -> Self:
        """Read `[METHOD:]METRIC[:CLASS][@SHIFT or SET]`, a comparison and a number; or `not-promised`.

        `measured` names the metrics of a finished run, which may come from a plug-in that is not loaded.
        """
        if text.strip() == _NOT_PROMISED:
            return cls(text, GUARD, _NOT_PROMISED, "", "", 0)
        if not (found := _FORM.fullmatch(text.strip())):
            raise InputError(
                f"--fail-if takes a condition in quotes, such as 'ece>0.05' or 'accuracy@noise<80%', not '{text}'."
            )
        metric = found["metric"].lower()
        bound = float(found["bound"]) / (100 if found["percent"] else 1)
        if metric not in GLOSSARY and metric not in measured:
            raise unknown_name("metric", metric, dict.fromkeys([*GLOSSARY, *measured]))
        if metric in GLOSSARY and GLOSSARY[metric].form == "percent" and bound > 1:
            raise InputError(f"--fail-if '{text}': {metric} is a fraction. Write {bound / 100:g} or {bound:g}%.")
        metric += found["subject"] or ""
        return cls(text, (found["method"] or "").lower(), metric, found["place"] or "", found["sign"], bound)

    def check_names(self, plan: Plan) -> None:
        """Before any work, refuse a condition on a method, shift, set or class that the run will not have."""
        if self.method and self.method not in (*plan.methods, GUARD):
            if reason := plan.skipped.get(self.method):
                raise InputError(f"--fail-if '{self.text}': the run leaves {self.method} out: {reason.rstrip('.')}.")
            raise unknown_name("method of this run", self.method, (*plan.methods, GUARD))
        if self.place and self.place not in (places := [*plan.shifts, *plan.other_sets]):
            raise unknown_name("shift or set of this run", self.place, places or ["none"])
        name, _, subject = self.metric.partition(":")
        if name.startswith("ood_") and not plan.other_sets:
            raise InputError(f"--fail-if '{self.text}': {name} needs images of unknown classes. Give them with --ood.")
        if name not in _OF_MAX_MISS:
            if subject and not _is_threshold(subject):
                raise InputError(f"--fail-if '{self.text}': {name} is not measured by class. Leave ':{subject}' out.")
        elif not plan.constraints:
            raise InputError(f"--fail-if '{self.text}': {name} is measured only for a class that --max-miss names.")
        elif subject not in plan.constraints:
            raise unknown_name("--max-miss class in --fail-if", subject, plan.constraints)

    def failures(self, findings: Findings) -> Iterator[str]:
        """Yield a line for each figure that meets the condition. An undefined one fails too: it proves nothing."""
        if self.metric == _NOT_PROMISED:
            if not (promises := findings.guard.promises if findings.guard else ()):
                yield f"{self.text}: no promise was asked for. Give --max-error or --max-miss"
            yield from (f"{self.text}: {_unmet(each)}" for each in promises if not each.kept)
            return
        method = self.method_in(findings)
        for condition in self.conditions(findings):
            value = findings.estimate(self.metric, method, condition).value
            if math.isnan(value) or COMPARISONS[self.sign](value, self.bound):
                figure = "undefined" if math.isnan(value) else f"{value:.4g}"
                yield f"{self.text}: {self.metric} of {method} is {figure} {spelt(condition)}"

    def method_in(self, findings: Findings) -> str:
        """Name the method that it is about: by default the first, or the guard where only that has the metric."""
        of_model = self.metric in findings.evaluations[findings.baseline, CLEAN].metrics
        of_guard = findings.estimate(self.metric, GUARD).defined and not of_model
        method = self.method or (GUARD if of_guard else findings.baseline)
        if method not in (known := dict.fromkeys(name for name, _ in findings.evaluations)):
            raise unknown_name("method of this run", method, known)
        return method

    def conditions(self, findings: Findings) -> list[Condition]:
        """List the sets and strengths that it is about."""
        places = {name: [Condition(name)] for name in findings.ood}
        places |= {sweep.shift: sweep.conditions for sweep in findings.sweeps}
        if not self.place:
            return [*map(Condition, findings.ood)] if self.metric.startswith("ood_") and findings.ood else [CLEAN]
        if self.place not in places:
            raise unknown_name("shift or set of this run", self.place, [*places] or ["none"])
        return places[self.place]


def failed_conditions(findings: Findings, checks: Sequence[Check]) -> list[str]:
    """Give a line for each promise that could not be certified, and for each condition that holds."""
    lines = []
    if not any(check.metric == _NOT_PROMISED for check in checks):
        unkept = (each for each in (findings.guard.promises if findings.guard else ()) if not each.kept)
        lines += [f"{'--max-miss' if each.subject else '--max-error'}: {_unmet(each)}" for each in unkept]
    for check in checks:
        try:
            lines += check.failures(findings)
        except InputError as error:  # a method of the plan may turn out not to fit
            lines.append(f"{check.text}: {str(error).rstrip('.')}")
    return lines


def _unmet(promise: Promise) -> str:
    """Say what was asked, what was certified in its place, and what to do."""
    if promise.kept_on_clean:
        asked, where = promise.at_most(promise.asked), promise.in_words(promise.unmet, "or")
        return f"it cannot be promised {where} that {asked}. Ask for a higher level, or leave that out of --promise-on"
    certified = "Nothing was certified in its place."
    if promise.bound is not None:
        certified = f"All that was certified is that {promise.at_most(promise.bound)}."
    otherwise = f"give about {promise.needed:,} labelled images in all" if promise.needed else "improve the model"
    otherwise += ", which may still show the level to be out of reach" if promise.may_be_out_of_reach else ""
    asked = promise.at_most(promise.asked)
    return f"it cannot be promised that {asked}. {certified} Ask for a higher level, or {otherwise}"


def _is_threshold(subject: str) -> bool:
    return subject in {f"{least:g}" for least in OTHER_THRESHOLDS}


def spelt(condition: Condition) -> str:
    if condition.shift != CLEAN.shift:
        return f"under {condition.shift} {condition.strength:g}"
    return "on the clean test set" if condition == CLEAN else f"against {condition.dataset}"
