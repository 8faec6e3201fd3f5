import csv
import io
from dataclasses import replace

import pytest
from report.runs import calibrated, full_run, run

from surefoot.core.exhibits import Table
from surefoot.engine.findings import Condition
from surefoot.report.sheets import metric_rows, metrics_csv, table_csv


def test_every_estimate_is_one_row_to_seven_digits():
    findings = full_run()
    text = metrics_csv(findings)
    rows = list(csv.DictReader(io.StringIO(text)))
    assert text.startswith("method,dataset,shift,strength,metric,value,low,high\nvanilla,test,none,0,accuracy,")
    assert len(rows) == sum(len(evaluation.metrics) for evaluation in findings.evaluations.values())
    assert {row["strength"] for row in rows} == {"0", "0.05", "1", "15"}
    for row in rows:
        condition = Condition(row["dataset"], row["shift"], float(row["strength"]))
        estimate = findings.estimate(row["metric"], row["method"], condition)
        written = [float(row[name]) for name in ("value", "low", "high")]
        assert written == pytest.approx([estimate.value, estimate.low, estimate.high], rel=1e-8)


def test_the_order_does_not_depend_on_the_order_of_the_work():
    findings = full_run()
    assert metrics_csv(replace(findings, evaluations=dict(reversed(findings.evaluations.items())))) == metrics_csv(
        findings
    )


def test_an_undefined_value_is_an_empty_cell():
    logits, _ = calibrated(50)
    findings = run({"vanilla": logits}, logits.argmax(1))
    assert "vanilla,test,none,0,auroc,,,\n" in metrics_csv(findings)
    assert next(row for row in metric_rows(findings) if row["metric"] == "auroc")["value"] is None


def test_users_text_stays_text():
    rows = (("=1+1", -1.5), (" @sum", None), ('a,"b"\nc', 3), ("x\r=2", float("nan")))
    written = list(csv.reader(io.StringIO(table_csv(Table("t", "", "", ("-name", "value"), rows)))))
    assert written == [["'-name", "value"], ["'=1+1", "-1.5"], ["' @sum", ""], ['a,"b"\nc', "3"], ["x =2", ""]]
