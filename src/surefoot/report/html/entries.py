"""Lists the methods that a page shows. Each is a row in every table, and a line of one colour in every chart."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation
from surefoot.engine.findings import CLEAN, Condition, Findings, MethodInfo
from surefoot.report import comparisons
from surefoot.report.comparisons import recommended

# Colour alone keeps about eight lines apart, so the later ones are also dashed.
COLOURS = (
    *("#334155", "#0b7fd1", "#e8890c", "#0a9e73", "#d1402b", "#a357d6", "#e36fae", "#8a6a1f"),
    *("#16b5c9", "#7fa80f", "#3b34b8", "#94134f", "#8d99a8", "#d4b106"),
)
DASHES = ("none", "6 4", "1 4")


@dataclass(frozen=True)
class ListedMethod:
    """One method of one run, with its label and colour."""

    key: str  # its CSS class
    label: str
    findings: Findings = field(repr=False)
    method: MethodInfo
    colour: str
    dash: str
    prominent: bool  # its interval band shows without pointing at it
    rescored: bool = False  # it differs from another entry only in how it orders answers
    sidelined: bool = False  # its lines are hidden until the reader clicks on it

    def evaluation(self, condition: Condition = CLEAN) -> Evaluation:
        return self.findings.evaluations.get((self.method.name, condition), Evaluation())

    def estimate(self, metric: str, condition: Condition = CLEAN) -> Estimate:
        return self.findings.estimate(metric, self.method.name, condition)

    def detail(self, name: str, condition: Condition = CLEAN) -> Tensor | None:
        return self.evaluation(condition).details.get(name)

    @property
    def badges(self) -> list[str]:
        advice, methods = self.findings.advice, self.findings.methods
        if len(methods) == 1:
            return []
        picks = {"one pass": advice.one_pass, "any cost": advice.any_cost}
        budgets = [budget for budget, choice in picks.items() if choice and choice.method == self.method.name]
        if budgets and len(recommended(self.findings)) == 1:
            return ["recommended"]
        return [f"recommended: {budget}" for budget in budgets]


def of_run(findings: Findings) -> list[ListedMethod]:
    """List all the methods of a run."""
    leading = {findings.baseline, *recommended(findings)}
    entries = []
    rescored = comparisons.rescored(findings)
    sidelined = comparisons.sidelined(findings)
    in_view_first = sorted(findings.methods, key=lambda method: method.name in sidelined)
    for index, method in enumerate(findings.methods):
        place = in_view_first.index(method)
        colour, dash = COLOURS[place % len(COLOURS)], DASHES[place // 8 % len(DASHES)]
        prominent = method.name in leading or len(findings.methods) <= 3
        entry = ListedMethod(f"m{index}", method.name, findings, method, colour, dash, prominent)
        entries.append(replace(entry, rescored=method.name in rescored, sidelined=method.name in sidelined))
    return entries


def of_runs(runs: Mapping[str, Findings]) -> list[ListedMethod]:
    """List each run's baseline, with a solid line, and its recommended methods, with broken ones of the same colour."""
    entries: list[ListedMethod] = []
    for index, (label, findings) in enumerate(runs.items()):
        methods = {method.name: method for method in findings.methods}
        for name, dash in zip(dict.fromkeys([findings.baseline, *recommended(findings)]), DASHES, strict=False):
            colour, key = COLOURS[(index + 1) % len(COLOURS)], f"r{len(entries)}"
            entries.append(
                ListedMethod(key, f"{label}: {name}", findings, methods[name], colour, dash, dash == DASHES[0])
            )
    return entries
