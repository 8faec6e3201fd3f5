"""The files that a run's report consists of."""

from pathlib import Path

from surefoot.engine.findings import Findings
from surefoot.report.assessment.commands import stored_settings
from surefoot.report.html.page import EXAMPLES_FILE, render, render_apart
from surefoot.report.sharing import shareable, shareable_folder
from surefoot.report.sheets import csv_files
from surefoot.report.verdict_json import verdict_json
from surefoot.report.words.verdict import verdict


def report_files(findings: Findings, folder: Path, embed_examples: bool | None = None) -> dict[str, str]:
    """Give the text of each file of the report, by its name.

    Args:
        findings: What the run found.
        folder: Where the run is saved. The commands that the verdict suggests name it.
        embed_examples: Whether report.html itself holds test images, their names and full paths. By default the
            run's `embed_examples` setting decides.
    """
    if embed_examples is None:
        embed_examples = stored_settings(findings).get("embed_examples", False)
    if embed_examples:
        files = {"report.html": render(findings, folder)}
    else:
        files = dict(zip(("report.html", EXAMPLES_FILE), render_apart(findings, folder), strict=True))
    public = shareable(findings)
    files["verdict.json"] = verdict_json(public, verdict(public, shareable_folder(folder)))
    return files | csv_files(findings)
