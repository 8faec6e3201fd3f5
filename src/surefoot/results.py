"""What `score`, `audit` and `study` return."""

import html
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from surefoot.core.errors import InputError, import_extra, reading, unknown_name
from surefoot.core.metric import Estimate
from surefoot.core.process import library_call
from surefoot.core.storage import AnyPath
from surefoot.engine.findings import Condition, Findings
from surefoot.engine.run_folder import RunFolder, load_findings
from surefoot.engine.run_history import guard_folders
from surefoot.guard.folder import IN_A_RUN, MANIFEST, copy_folder
from surefoot.guard.guard import Guard
from surefoot.guard.info import GUARD
from surefoot.invocation import warn
from surefoot.report import abstention
from surefoot.report.checks import Check
from surefoot.report.sheets import metric_rows
from surefoot.report.words.verdict import verdict


@dataclass(frozen=True, repr=False)
class Results:
    """A run's figures, verdict and guard.

    Attributes:
        findings: Everything that the run found.
        folder: Where it is saved, if it is.
        failed: A sentence for each `fail_if` condition that held, and for each promise that could not be certified.
        replaced: Where the report and guard are kept that saving this run replaced.
        not_replaced: The folder that was asked for, if this run failed and so left the guard there in place.
    """

    findings: Findings
    folder: Path | None = None
    made_guard: Guard | None = field(default=None, compare=False)  # by this very run, rather than read from its folder
    failed: tuple[str, ...] = field(default=(), compare=False)
    replaced: Path | None = field(default=None, compare=False)
    not_replaced: Path | None = field(default=None, compare=False)
    guard_manifest: bytes = field(default=b"", compare=False)  # the folder's guard.json, as it was with these findings

    @classmethod
    @library_call()
    def load(cls, folder: AnyPath) -> Self:
        """Open a saved run, from the folder that `out=` or --out named."""
        path = Path(folder).expanduser()
        return cls(load_findings(path), path, guard_manifest=_manifest_in(path / IN_A_RUN))

    @cached_property
    def guard(self) -> Guard:
        """Ready for new images. Of a run that was loaded, it is `Guard.load(folder)`."""
        if self.made_guard is not None:
            return self.made_guard
        if self.folder is None:
            raise InputError("These results were not made by a run, so they have no guard.")
        return Guard.load(self._saved_guard() or self.folder)

    def _saved_guard(self) -> Path | None:
        """The folder of the guard that belongs to these findings, even if a later run has replaced it."""
        if self.folder is None or not self.guard_manifest:
            return None
        for folder in guard_folders(self.folder):
            if _manifest_in(folder) == self.guard_manifest:
                return folder
        raise InputError(f"The guard in {self.folder} has changed since these results were loaded. Load them again.")

    @property
    def notice(self) -> str:
        """What became of the run that the folder held before, in words; empty if there was none."""
        if self.not_replaced:
            return (
                f"This run failed, so {self.not_replaced} keeps its earlier report and guard. "
                f"This run's are in {self.folder}."
            )
        return f"The report and guard that this run replaced are kept in {self.replaced}." if self.replaced else ""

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
        measured = {name for evaluation in self.findings.evaluations.values() for name in evaluation.metrics}
        return [line for each in conditions for line in Check.parse(each, measured).failures(self.findings)]

    @library_call()
    def save(self, folder: AnyPath, *, embed_examples: bool | None = None) -> Self:
        """Write the report, the tables and the guard, and return these results with their new folder.

        A run that the folder holds already is kept in its subfolder replaced/N, which `replaced` then names.

        Args:
            folder: A folder that is new, empty or a run's.
            embed_examples: Put the test images, their names and full paths into report.html itself, rather than into
                report-examples.js beside it. By default the run's `embed_examples` setting decides.
        """
        from surefoot.report.files import report_files

        run, kept = RunFolder(Path(folder).expanduser()), []
        pages = report_files(self.findings, run.path, embed_examples)

        def commit(_: Path, manifest: bytes) -> None:
            kept.append(run.write(self.findings, {**pages, f"{IN_A_RUN}/{MANIFEST}": manifest}))

        with run.claimed():
            guard, spare = run.path / IN_A_RUN, guard_folders(run.path)
            if self.made_guard is not None:
                self.made_guard.write(guard, commit, spare)
            elif source := self._saved_guard():
                copy_folder(source, guard, commit, spare)
            else:
                kept.append(run.write(self.findings, pages))
            saved = replace(
                self, folder=run.path, replaced=kept[0], not_replaced=None, guard_manifest=_manifest_in(guard)
            )
        warn(saved.notice)
        return saved

    def __repr__(self) -> str:
        return "\n".join(filter(None, (self.findings.title, self.verdict, *self.failed, self.notice)))

    def _repr_html_(self) -> str:
        from surefoot.report.html.page import render

        # In a frame, the report's styles and the notebook's leave each other alone.
        page = html.escape(render(self.findings, self.folder))
        return f'<iframe sandbox width="100%" height="720" srcdoc="{page}"></iframe>'


def _manifest_in(folder: Path) -> bytes:
    with reading(folder / MANIFEST):
        return (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""


def _spelt(condition: Condition) -> str:
    return f"{condition.dataset}/{condition.shift}/{condition.strength:g}"
