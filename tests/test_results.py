import html
import re
import shlex

import numpy as np
import pytest

import surefoot
from surefoot.cli import main


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Three answers in four are right, all at a confidence of 0.9: an ECE of 0.15."""
    folder = tmp_path_factory.mktemp("outputs")
    np.savez(folder / "test.npz", probs=np.tile([0.9, 0.1], (200, 1)), labels=np.arange(200) % 4 == 0)
    np.savez(folder / "odd.npz", probs=np.tile([0.6, 0.4], (50, 1)))
    return folder


@pytest.fixture(scope="module")
def results(outputs):
    return surefoot.score(outputs / "test.npz", ood=outputs / "odd.npz", settings={"title": '"><script>'})


@pytest.mark.parametrize(
    ("condition", "fails"),
    [
        ("ece>0.14", True),
        ("ECE > 16%", False),
        ("accuracy<=0.75", True),
        ("accuracy<0.75", False),
        ("vanilla+temperature:ece>0.14", False),
        ("ood_auroc<0.99", False),
        ("ood_fpr95@odd>=0", True),
        ("miou<0.5", True),  # undefined
    ],
)
def test_conditions(results, condition, fails):
    assert bool(results.failures(condition)) == fails


@pytest.mark.parametrize(
    ("condition", "cause"),
    [("ece", "in quotes"), ("eec>1", "'ece'"), ("ece>5", "5%"), ("ensemble:ece>0", "method"), ("ece@fog>0", "odd")],
)
def test_a_faulty_condition_is_named(results, condition, cause):
    with pytest.raises(surefoot.InputError, match=cause):
        results.failures(condition)


def test_the_exit_status_gates_a_model(outputs, tmp_path, capsys):
    def status(*conditions):
        return main(["score", str(outputs / "test.npz"), "--out", str(tmp_path / "run"), "--fail-if", *conditions])

    assert status("eec>0.2") == 2
    assert not (tmp_path / "run").exists()
    assert status("accuracy<0.5", "ece>0.05") == 1
    assert "ece of vanilla is 0.15" in capsys.readouterr().err
    assert (tmp_path / "run" / "report.html").exists()
    assert status("ece>0.2") == 0


def test_a_data_frame(results):
    figures = results.to_frame().set_index(["method", "dataset", "metric"])["value"]
    assert figures["vanilla", "test", "ece"] == pytest.approx(0.15)


def test_a_notebook_shows_the_report_in_a_frame_of_its_own(results):
    shown = results._repr_html_()
    page = html.unescape(re.fullmatch(r'<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>', shown)[1])
    assert "overconfident" in page
    assert '"><script>' not in page


def test_a_tilde_is_the_home_folder_for_what_is_written_too(outputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    surefoot.score(outputs / "test.npz", methods="vanilla", out="~/a")
    surefoot.Results.load("~/a").save("~/b")
    surefoot.compare(["~/a", "~/b"], "~/both.html")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["a", "b", "both.html"]


def test_only_a_run_from_the_command_line_records_one(outputs, tmp_path):
    words = ["score", str(outputs / "test.npz"), "--methods", "vanilla", "--out", str(tmp_path / "a run")]
    assert main(words) == 0
    assert shlex.split(surefoot.Results.load(tmp_path / "a run").findings.command) == ["surefoot", *words]
    assert not surefoot.score(outputs / "test.npz", methods="vanilla").findings.command
