"""Findings -> one HTML file that opens offline."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from surefoot.engine.findings import Findings, Sweep
from surefoot.report import variants
from surefoot.report.comparisons import measurable
from surefoot.report.glossary import BY_ORDER, SHARE, metric
from surefoot.report.html import entries, figures, grids, unknown_section
from surefoot.report.html.guard_section import guard_section
from surefoot.report.words import wording
from surefoot.report.words.shifts import breaking_point
from surefoot.report.words.verdict import verdict

_ORDERING = ("auroc", "aurc", "flagged_wrong", "rar", "rer", "rar_at_rer")
_RANGE = re.compile(r"(\([\d.,]+ to [\d.,]+%?\))")  # an interval within a sentence, which is set in grey


def render(findings: Findings, folder: Path | None = None) -> str:
    methods, profile = entries.of_run(findings), findings.profile
    distinct = [entry for entry in methods if not entry.rescored]
    headline = grids.columns(distinct, (*profile.headline, profile.ranked_by))
    shown = {*BY_ORDER, *(column.metric.name for column in headline)}
    others = grids.columns(distinct, (name for name in grids.measured(distinct) if name not in shown))
    ordering = grids.columns(methods, _ORDERING)
    more_ordering = grids.columns(methods, (name for name in BY_ORDER if name not in _ORDERING))
    ood = unknown_section.blocks(findings, methods)
    leading = (profile.quality, *(profile.brief or ["confidence"]), "ece", "auroc", *profile.headline)
    key_figures = grids.columns(methods[:1], leading)[:4]
    every_column = (
        *headline,
        *others,
        *ordering,
        *more_ordering,
        *(each for block in ood for each in block.columns + block.others),
    )
    return _templates().get_template("report.html").render(
        findings=findings,
        entries=methods,
        distinct=distinct,
        rescored=variants.rescored(findings),
        verdict=verdict(findings, folder),
        key_figures=key_figures,
        headline=headline,
        others=others,
        forest=grids.forest(distinct, profile.ranked_by),
        reliability=figures.reliability(distinct),
        sweeps=[
            (sweep, breaking_point(findings, sweep), figures.against_strength(methods, sweep, profile.swept))
            for sweep in findings.sweeps
        ],
        curves=figures.ranking_curves(methods),
        ordering=ordering,
        more_ordering=more_ordering,
        ood=ood,
        guard=guard_section(findings),
        confusion=grids.confusion(methods[0]),
        glossary=dict.fromkeys(column.metric for column in every_column),
    )  # fmt: skip


def render_comparison(runs: Mapping[str, Findings]) -> str:
    """Several runs side by side, each under its label."""
    methods, profiles = entries.of_runs(runs), [findings.profile for findings in runs.values()]
    headline = grids.columns(methods, (name for profile in profiles for name in (*profile.headline, profile.ranked_by)))
    swept = dict.fromkeys(name for profile in profiles for name in profile.swept)
    return _templates().get_template("comparison.html").render(
        runs=runs,
        entries=methods,
        verdicts={label: verdict(findings) for label, findings in runs.items()},
        headline=headline,
        curves=[figures.overlaid_reliability(methods), *figures.ranking_curves(methods)[:2]],
        sweeps=[(sweep, None, figures.against_strength(methods, sweep, swept)) for sweep in _shared(runs.values())],
        glossary=[column.metric for column in headline],
    )  # fmt: skip


def _shared(runs: Iterable[Findings]) -> list[Sweep]:
    """The shifts that two runs or more have, at every strength that any of them tried."""
    by_shift: dict[str, list[Sweep]] = {}
    for findings in runs:
        for sweep in findings.sweeps:
            by_shift.setdefault(sweep.shift, []).append(sweep)
    return [
        replace(sweeps[0], strengths=tuple(sorted({x for sweep in sweeps for x in sweep.strengths})), samples=())
        for sweeps in by_shift.values()
        if len(sweeps) > 1
    ]


@cache
def _templates() -> Environment:
    loader = PackageLoader("surefoot.report")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals.update(metric=metric, SHARE=SHARE, MOST_ROWS=grids.MOST_ROWS, FEW=figures.FEW)
    templates.filters.update(counted=wording.counted, duration=wording.duration, percent=wording.percent)
    templates.filters.update(cell=grids.cell, heading=grids.heading, split_at_ranges=_RANGE.split)
    templates.tests.update(measurable=measurable)
    return templates
