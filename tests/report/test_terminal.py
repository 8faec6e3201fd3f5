from dataclasses import replace

from report.runs import calibrated, full_run, run
from rich.console import Console

from surefoot.report.html.page import render
from surefoot.report.terminal import summary


def printed(findings):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(summary(findings))
    return capture.get()


def test_a_long_name_and_its_figures_fit_one_line_of_80_columns():
    logits, truth = calibrated()
    findings = run({"vanilla": logits * 3, "dropout-ensemble+temperature": logits}, truth)
    text = printed(findings)
    row = next(line for line in text.splitlines() if line.startswith("dropout-ensemble+temperature*"))
    assert f"{findings.estimate('ece', 'dropout-ensemble+temperature').value:.1%}" in row
    assert "overconfident" in text


def test_users_text_is_neither_markup_nor_escape_codes():
    text = printed(full_run("[/b]:smile:\x1b[2J\x9b\x07"))
    assert "[/b]:smile:" in text
    assert not {"\x1b", "\x9b", "\x07"} & set(text)


def test_the_terminal_leaves_the_evidence_to_the_report():
    findings = full_run()
    assert "Against your model it cuts log loss" in render(findings)
    assert "Against" not in printed(findings)


def test_routine_notes_are_folded_away_and_others_stay_in_view():
    findings = replace(
        full_run(), input_notes=("It was read as logits.", "A guess."), routine_notes=("It was read as logits.",)
    )
    assert "A guess." in printed(findings) and "read as logits" not in printed(findings)
    in_view, folded = render(findings).split('<details id="routine">')
    assert "A guess." in in_view and "read as logits" not in in_view
    assert "read as logits" in folded.partition("</details>")[0]
