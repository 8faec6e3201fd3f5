"""What `score`, `audit` and `study` return."""

import html
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from surefoot.core.errors import InputError, import_extra, unknown_name
from surefoot.core.storage import AnyPath
from surefoot.core.tally import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.engine.guard_info import GUARD
from surefoot.engine.run_folder import RunFolder, load_findings
from surefoot.guard.folder import IN_A_RUN, MANIFEST, copy_folder
from surefoot.guard.guard import Guard
from surefoot.report import abstention
from surefoot.report.checks import Check
from surefoot.report.sheets import metric_rows
from surefoot.report.words.verdict import verdict


@dataclass(frozen=True, repr=False)
class Results:
    findings: Findings
    folder: Path | None = None
    made_guard: Guard | None = field(default=None, compare=False)  # by this very run, rather than read from its folder

    @classmethod
    def load(cls, folder: AnyPath) -> Self:
        path = Path(folder).expanduser()
        return cls(load_findings(path), path)

    @cached_property
    def guard(self) -> Guard:
        """Ready for new images. Of a run that was loaded, it is `Guard.load(folder)`."""
        if self.made_guard is not None:
            return self.made_guard
        if self.folder is None:
            raise InputError("These results were not made by a run, so they have no guard.")
        return Guard.load(self.folder)

    @property
    def verdict(self) -> str:
        return str(verdict(self.findings, self.folder))

    @property
    def methods(self) -> list[str]:
        return [method.name for method in self.findings.methods]

    @property
    def recommended(self) -> str:
        """The cheapest method that is not measurably worse than the best."""
        return self.findings.advice.any_cost.method

    def estimate(
        self, metric: str, method: str | None = None, *, dataset: str = "test", shift: str = "none", strength: float = 0
    ) -> Estimate:
        """A figure's `.value`, `.low` and `.high`, NaN where undefined. The method defaults to the first."""
        method, condition = method or self.methods[0], Condition(dataset, shift, strength)
        if method not in (*self.methods, GUARD):
            raise unknown_name("method", method, self.methods)
        found = {each: evaluation for (name, each), evaluation in self.findings.evaluations.items() if name == method}
        if condition not in found:
            raise unknown_name("dataset, shift and strength", _spelt(condition), map(_spelt, found))
        if metric not in found[condition].metrics:
            raise unknown_name("metric", metric, found[condition].metrics)
        return found[condition].metrics[metric]

    def abstention(self, threshold: float, method: str | None = None, *, dataset: str = "test") -> dict[str, float]:
        """`ct`, `cf`, `ut`, `uf`, `rar` and `rer` at any threshold: on the test set, or its mix with an unknown one."""
        self.estimate("rar", method, dataset=dataset)  # for its errors
        found = abstention.counts(self.findings, method or self.methods[0], dataset, threshold)
        return {name: value.item() for name, value in found.items()}

    def __getitem__(self, metric: str) -> float:
        """Of the first method, which is vanilla wherever that was run, on the clean test set."""
        return self.estimate(metric).value

    def rows(self) -> list[dict[str, Any]]:
        """Those of metrics.csv."""
        return metric_rows(self.findings)

    def to_frame(self) -> Any:
        """The rows of metrics.csv as a pandas DataFrame."""
        return import_extra("pandas", "pandas").DataFrame(self.rows())

    def failures(self, *conditions: str) -> list[str]:
        """A line for each figure that meets a condition such as "ece>0.05", as `--fail-if` has them."""
        return [line for condition in conditions for line in Check.parse(condition).failures(self.findings)]

    def save(self, folder: AnyPath, *, embed_examples: bool | None = None) -> Self:
        """Write the report, the tables and the guard, as `out=` does."""
        from surefoot.report.files import report_files

        run = RunFolder(Path(folder).expanduser())
        pages = report_files(self.findings, run.path, embed_examples)

        def commit(_: Path, manifest: bytes) -> None:
            run.write(self.findings, {**pages, f"{IN_A_RUN}/{MANIFEST}": manifest})

        with run.claimed():
            if self.made_guard is not None:
                self.made_guard.write(run.path / IN_A_RUN, commit)
            elif self.folder is not None and (self.folder / IN_A_RUN / MANIFEST).is_file():
                copy_folder(self.folder / IN_A_RUN, run.path / IN_A_RUN, commit)
            else:
                run.write(self.findings, pages)
        return replace(self, folder=run.path)

    def __repr__(self) -> str:
        return f"{self.findings.title}\n{self.verdict}"

    def _repr_html_(self) -> str:
        from surefoot.report.html.page import render

        # In a frame, the report's styles and the notebook's leave each other alone.
        page = html.escape(render(self.findings, self.folder))
        return f'<iframe sandbox width="100%" height="720" srcdoc="{page}"></iframe>'


def _spelt(condition: Condition) -> str:
    return f"{condition.dataset}/{condition.shift}/{condition.strength:g}"
