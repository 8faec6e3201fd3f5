"""A run in a few lines of a terminal."""

from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from surefoot.core.errors import printable
from surefoot.engine.findings import Findings
from surefoot.report import variants
from surefoot.report.comparisons import mean_over_unknowns, recommended
from surefoot.report.glossary import BY_ORDER, metric
from surefoot.report.words.verdict import verdict
from surefoot.report.words.wording import counted

_TONES = {"good": "bold green", "bad": "bold yellow", "plain": "bold"}


def summary(findings: Findings, folder: Path | None = None) -> RenderableType:
    said = verdict(findings, folder)
    points = Table.grid(padding=(0, 2))
    points.add_column(no_wrap=True)
    points.add_column(overflow="fold")
    for point in said.points:
        points.add_row(
            plain_text(point.label, _TONES[point.tone]),
            Text(" ").join(filter(None, (plain_text(point.lead, "bold"), plain_text(point.text)))),
        )
        for item in point.items:
            points.add_row("", plain_text(f"- {item}"))
    return Group("", _methods(findings), "", plain_text(said.headline, "bold"), "", points)


def _methods(findings: Findings) -> Table:
    profile, chosen = findings.profile, recommended(findings) if len(findings.methods) > 1 else []
    names = dict.fromkeys((profile.quality, *profile.brief, "ece", profile.ranked_by, "auroc"))
    rows = [metric(name) for name in names if any(findings.estimate(name, m.name).defined for m in findings.methods)]
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption_justify="left", collapse_padding=len(rows) > 4
    )
    table.title, table.title_justify = plain_text(findings.title, "bold"), "left"
    rescored, sidelined = variants.rescored(findings), variants.sidelined(findings)
    unknowns = [metric("ood_auroc")] if findings.ood else []
    remarks = [
        "* recommended" if chosen else "",
        f"the report has {counted(len(sidelined), 'more score')}" if sidelined else "",
    ]
    table.caption = "; ".join(filter(None, remarks)) or None
    table.add_column("Method", overflow="fold")
    for title in (*(row.title for row in rows + unknowns), "Passes"):
        table.add_column(plain_text(title), justify="right", no_wrap=True)
    for method in (each for each in findings.methods if each.name not in sidelined):
        marked = method.name in chosen
        own = [row for row in rows if row.name in BY_ORDER or method.name not in rescored]
        figures = [row.show(findings.estimate(row.name, method.name).value) if row in own else "" for row in rows]
        figures += [row.show(mean_over_unknowns(findings, row.name, method.name).value) for row in unknowns]
        table.add_row(
            plain_text(method.name + (" *" if marked else "")),
            *figures,
            str(method.passes),
            style="bold" if marked else "",
        )
    return table


def plain_text(words: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape codes in the words take effect."""
    return Text(printable(words).replace("\n", " "), style)
