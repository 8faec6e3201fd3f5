"""The files that a run's report consists of."""

from pathlib import Path

from surefoot.engine.findings import Findings
from surefoot.report.html.page import render
from surefoot.report.sheets import csv_files


def report_files(findings: Findings, folder: Path, embed_examples: bool | None = None) -> dict[str, str]:
    """Give the text of each file of the report, by its name.

    Args:
        findings: What the run found.
        folder: Where the run is saved. The commands that the verdict suggests name it.
        embed_examples: Whether report.html itself holds test images, their names and full paths. By default the
            run's `embed_examples` setting decides.
    """
    return {"report.html": render(findings, folder), **csv_files(findings)}
