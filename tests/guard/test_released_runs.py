"""Runs that earlier releases saved open whole, and their guards give the answers that they gave then."""

import csv
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import surefoot
from surefoot import Guard, Results

FIXTURES = Path(__file__).parent / "fixtures"  # see scripts/make_release_fixtures.py
WITH_MODEL = ("classifier", "segmenter", "detector")
RUNS = (*WITH_MODEL, "class-logits", "mask-logits", "boxes")


@pytest.fixture(scope="module", params=sorted(FIXTURES.glob("version-*.tar.xz")), ids=lambda path: path.name)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_same_answers(run, name, release):
    expected = load_file(release / f"{name}.safetensors")
    inputs = expected.pop("inputs")
    guard = Guard.load(run, f"{FIXTURES / 'models.py'}:{name}" if name in WITH_MODEL else None)
    answers = guard(list(inputs) if name == "boxes" else inputs)
    if name == "mask-logits":  # under --max-miss, 0.2.0 gave a suspected pixel the watched label
        suspected = expected["label"] != inputs.argmax(1)
        assert suspected.any() and not answers.accepted[suspected].any()
        expected["label"] = inputs.argmax(1)
        expected["confidence"][suspected] = answers.confidence[suspected]
    for field, values in expected.items():
        found = getattr(answers, field)
        found = torch.cat(found) if isinstance(found, list) else found
        torch.testing.assert_close(found, values, atol=1e-4, rtol=1e-4, msg=lambda fault, field=field: field + fault)
    assert len(list(answers.rows())) >= len(inputs) and guard.survey(answers).images == len(inputs)


def figures(run):
    with (run / "metrics.csv").open(newline="") as file:
        return {tuple(row[:5]): row[5:] for row in csv.reader(file)}


@pytest.mark.parametrize("name", RUNS)
def test_a_released_guard_gives_the_same_answers(release, name):
    assert_same_answers(release / name, name, release)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_opens_whole_and_can_be_saved_again(release, name, tmp_path):
    results = Results.load(release / name)
    assert results.verdict and results.recommended in results.methods
    assert results["ece"] == pytest.approx(float(figures(release / name)["vanilla", "test", "none", "0", "ece"][0]))
    results.save(tmp_path)
    assert figures(release / name).items() <= figures(tmp_path).items()
    assert results.findings.title in (tmp_path / "report.html").read_text()
    assert Results.load(tmp_path).verdict == results.verdict.replace(str(results.folder), str(tmp_path))
    assert_same_answers(tmp_path, name, release)


def test_released_runs_can_be_compared(release, tmp_path):
    page = surefoot.compare([release / "classifier", release / "class-logits"], tmp_path / "both.html").read_text()
    assert "classifier" in page and "class-logits" in page
