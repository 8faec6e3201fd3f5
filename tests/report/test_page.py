import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from report.runs import calibrated, full_run, noisy, run
from sklearn.metrics import auc, roc_auc_score

from surefoot.core.exhibits import Curve, Gallery, Picture, Plot
from surefoot.core.metric import Estimate, Evaluation
from surefoot.engine.findings import CLEAN
from surefoot.report.glossary import metric
from surefoot.report.html import entries, figures
from surefoot.report.html.charts import Axis
from surefoot.report.html.page import render, render_comparison
from surefoot.report.words.verdict import verdict

LOGITS, TRUTH = calibrated(400)
MARKUP = '</style></title><script>x</script>"><i a="{{ 7 }}'


class Page(HTMLParser):
    """Also checks that every element is closed in order, and that no undefined number is printed or drawn."""

    def __init__(self, html):
        super().__init__()
        self.open, self.elements, self.texts = [], [], {}
        self.feed(html)
        assert not self.open
        assert not re.search(r"\b(nan|inf|None)\b", re.sub(r'src="[^"]*"', "", html))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag not in ("meta", "link", "img", "input", "br"):
            self.open.append((tag, dict(attrs).get("id")))

    def handle_endtag(self, tag):
        assert self.open.pop()[0] == tag

    def handle_data(self, data):
        for _, name in self.open:
            self.texts[name] = self.texts.get(name, "") + data


def test_a_full_run_has_every_section_and_its_figures():
    findings = full_run()
    page = Page(render(findings))
    assert {"verdict", "methods", "reliability", "shifts", "ranking", "ood", "confusion", "repeat"} <= set(page.texts)
    assert verdict(findings).headline in page.texts["verdict"]
    for method in findings.methods:
        accuracy = findings.estimate("accuracy", method.name)
        assert f"{accuracy.value:.1%}{accuracy.low * 100:.1f} to {accuracy.high:.1%}" in page.texts["methods"]
    assert "of 30 rows. All are in rows.csv" in page.texts[None]


@pytest.mark.parametrize("draw", [render, lambda findings: render_comparison({MARKUP: findings, "other": findings})])
def test_users_text_stays_text_and_nothing_is_fetched(draw):
    page = Page(draw(full_run(MARKUP)))
    assert MARKUP in page.texts["methods"]
    assert not {"script", "i"} & {tag for tag, _ in page.elements}
    links = [attrs[name] for _, attrs in page.elements for name in ("src", "href") if name in attrs]
    assert all(link.startswith("data:") for link in links)


def test_the_networks_view_joins_the_verdict_only_when_assumed():
    findings = full_run()
    assert "What the network sees" in Page(render(findings)).texts["verdict"]
    assert "What the network sees" in Page(render(replace(findings, assumed=False))).texts["notes"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: run({"vanilla": LOGITS}, TRUTH, top1=True),
        lambda: run({"vanilla": LOGITS, "cooled": LOGITS / 2}, LOGITS.argmax(1)),
        lambda: run({"vanilla": LOGITS * 1e4}, LOGITS.argmin(1)),
        lambda: run({"vanilla": LOGITS[:1], "other": LOGITS[:1]}, TRUTH[:1], shifted={("dusk", 1): LOGITS[:1]}),
        lambda: run({"vanilla": LOGITS * 0}, TRUTH, ood={"same": LOGITS * 0}),
        lambda: replace(full_run(), evaluations={}),
    ],
    ids=["top-1", "all right", "all wrong", "one image", "constant", "no answers"],
)
def test_sparse_runs_still_make_a_page(make):
    findings = make()
    assert verdict(findings).headline in Page(render(findings)).texts["verdict"]
    assert verdict(findings).headline in Page(render_comparison({"only": findings})).texts[None]


def test_an_unknown_metric_shows_by_its_name():
    findings = run({"vanilla": LOGITS}, TRUTH)
    known = findings.evaluations["vanilla", CLEAN]
    extended = Evaluation(known.metrics | {"my_score": Estimate(0.123)}, known.details)
    text = Page(render(replace(findings, evaluations={("vanilla", CLEAN): extended}))).texts["methods"]
    assert "my_score" in text
    assert "0.123" in text


def test_many_classes_get_their_commonest_confusions_instead_of_a_matrix():
    truth = torch.arange(400) % 100
    html = render(run({"vanilla": torch.eye(100)[torch.where(truth == 7, 42, truth)] * 9}, truth))
    assert 'class="matrix"' not in html
    assert re.search(r"class 7class 42\s*4100.0%", Page(html).texts["confusion"])


def test_the_drawn_roc_curve_encloses_the_true_area():
    charts = {chart.title: chart for chart in figures.ranking_curves(entries.of_run(run({"vanilla": LOGITS}, TRUTH)))}
    confidence, predicted = LOGITS.softmax(1).max(1)
    area = auc(*zip(*charts["Right-vs-wrong ROC"].series[0].line, strict=True))
    assert area == pytest.approx(roc_auc_score(predicted == TRUTH, confidence), abs=1e-3)
    assert charts["Risk and coverage"].series[0].line[-1] == pytest.approx((1, int((predicted != TRUTH).sum()) / 400))


def test_a_tasks_chart_is_drawn_by_the_page_with_its_text_escaped():
    plot = Plot("Across", "Up", (Curve(MARKUP, ((0, 0.2), (0.5, 0.9), (1, 1))),), (0.5, 0.5), is_reliability=True)
    gallery = Gallery("Own chart", "", (Picture("", "A caption", plot),), shareable=True)
    page = Page(render(replace(run({"vanilla": LOGITS}, TRUTH), galleries=(gallery,))))
    assert ("path", {"class": "line", "d": "M0,800 500,100 1000,0"}) in page.elements
    assert all(text in page.texts[None] for text in (MARKUP, "A caption", "Across", "Up"))


def test_fourteen_methods_have_fourteen_colours():
    findings = run({f"method {index}": LOGITS[:20] for index in range(14)}, TRUTH[:20])
    assert len({entry.colour for entry in entries.of_run(findings)}) == 14


def test_a_comparison_overlays_only_the_shifts_that_runs_share():
    blurred = {("blur", 1): noisy(LOGITS, 1)}
    first = run(
        {"vanilla": LOGITS * 3, "cooled": LOGITS, "hot": LOGITS * 5}, TRUTH, shifted=blurred | {("fog", 1): LOGITS}
    )
    second = run({"vanilla": noisy(LOGITS, 2)}, TRUTH, shifted=blurred | {("blur", 2): noisy(LOGITS, 3)})
    page = Page(render_comparison({"old": first, "new": second}))
    assert re.findall(r"(?:old|new): [a-z]+", page.texts["methods"]) == ["old: vanilla", "old: cooled", "new: vanilla"]
    assert all(words in page.texts["shifts"] for words in ("blur", "old: vanilla", "new: vanilla"))
    assert "fog" not in page.texts["shifts"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e7) | st.just(math.nan), max_size=4))
def test_an_axis_holds_its_values_with_a_few_distinct_ticks(values):
    axis = Axis.over("", values)
    slack = (axis.high - axis.low) * 1e-5
    assert all(axis.low - slack <= value <= axis.high + slack for value in values if not math.isnan(value))
    assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 8


def test_a_small_difference_is_never_printed_as_zero():
    assert metric("nll").change(Estimate(-0.0004, -0.0006, -0.0002)) == "0.0004 (0.0002 to 0.0006)"
    assert metric("accuracy").change(Estimate(0.012, 0.004, 0.02)) == "1.2 points (0.4 to 2.0)"
