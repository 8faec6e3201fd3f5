"""A run on a folder that holds a guard never loses that guard, and a run that fails never replaces it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic import colour_net, logits_and_labels, write_folders

import surefoot
from surefoot import Guard, InputError, Results
from surefoot.cli import main


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("repeats")
    logits, labels = logits_and_labels(600, classes=3)
    np.savez(home / "good.npz", logits=logits, labels=labels, classes=["cat", "dog", "fox"])
    np.savez(home / "worse.npz", logits=logits.roll(1, 0), labels=labels, classes=["cat", "dog", "fox"])
    assert (
        main(["score", f"{home}/good.npz", "--methods", "vanilla", "--max-error", "0.4", "--out", f"{home}/run"]) == 0
    )
    return home


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "run", tmp_path / "run")


@pytest.fixture
def score(home, run, capsys):
    def again(name, *flags):
        capsys.readouterr()
        status = main(["score", f"{home}/{name}.npz", "--methods", "vanilla", "--out", str(run), *flags])
        return status, "".join(capsys.readouterr())

    return again


def files(run):
    paths = (*run.glob("[!.]*"), *run.glob("guard/*"))
    return {path.relative_to(run): path.read_bytes() for path in paths if path.is_file()}


def test_a_replaced_run_is_kept_whole_and_named(run, score):
    before = files(run)
    status, said = score("worse")
    assert status == 0 and str(run / "replaced" / "1") in said
    assert files(run / "replaced" / "1") == before
    assert "at most 40%" in Guard.load(run / "replaced" / "1").promise and Guard.load(run).promise == "No guarantee."
    assert Results.load(run / "replaced" / "1").save(run).replaced == run / "replaced" / "2"
    assert "at most 40%" in Guard.load(run).promise


def test_an_identical_run_keeps_no_copy_unless_a_table_was_edited(run, score):
    assert score("good", "--max-error", "0.4")[0] == 0 and not (run / "replaced").exists()
    (run / "mistakes.csv").write_text("checked")
    assert score("good", "--max-error", "0.4")[0] == 0
    assert (run / "replaced" / "1" / "mistakes.csv").read_text() == "checked"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fail-if accuracy<0.5", "accuracy of vanilla is 0.3"),
        ("--max-error 0.01", "cannot be promised that at most 1% of accepted"),
        ("--max-miss fox=0.001", "cannot be promised that at most 0.1% of “fox”"),
        ("--max-error 0.01 --fail-if not-promised", "not-promised: it cannot be promised"),
    ],
)
def test_a_run_that_fails_is_saved_apart(run, score, flags, cause):
    before = files(run)
    for _ in range(2):
        status, said = score("worse", *flags.split())
        assert status == 1 and said.count(cause) >= 1 and said.count("surefoot: failed") == 1
        assert str(run / "failed" / "1" / "report.html") in said
    assert files(run) == before and len(list((run / "failed").iterdir())) == 1
    assert Results.load(run / "failed" / "1")["accuracy"] < 0.4


def test_an_unmet_promise_fails_a_first_run_too_and_says_what_to_do(home, tmp_path, capsys):
    assert main(["score", f"{home}/good.npz", "--max-error", "0.001", "--out", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert "was certified" in said and "Ask for a higher level" in said and (tmp_path / "report.html").is_file()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fail-if acuracy<0.5", "'accuracy'"),
        ("--fail-if vanila:ece>0.5", "'vanilla'"),
        ("--fail-if ece@fog>0.5", "'fog'"),
        ("--fail-if ood_auroc<0.5", "--ood"),
        ("--fail-if missed:fox>0.5", "--max-miss"),
        ("--fail-if vanilla:ece:fox>0.5", "not measured by class"),
        ("--max-miss 2=0.5 --fail-if missed:foz>0.5", "'fox'"),
    ],
)
def test_a_mistyped_condition_is_refused_before_any_work(run, score, flags, cause):
    before, cached = files(run), set((run / "cache").iterdir())
    status, said = score("worse", *flags.split())
    assert status == 2 and cause in said
    assert files(run) == before and set((run / "cache").iterdir()) == cached


def test_python_is_told_the_same(home, run, caplog):
    failed = surefoot.score(home / "worse.npz", methods="vanilla", fail_if="accuracy<0.5", out=run)
    assert (failed.folder, failed.not_replaced) == (run / "failed" / "1", run) and "accuracy" in failed.failed[0]
    passed = surefoot.score(home / "worse.npz", methods="vanilla", fail_if="accuracy<0.1", out=run)
    assert (passed.folder, passed.replaced, passed.failed) == (run, run / "replaced" / "1", ())
    assert str(failed.folder) in caplog.text and str(passed.replaced) in caplog.text


def test_loaded_results_keep_their_own_guard_when_the_folder_moves_on(run, score, tmp_path):
    earlier = Results.load(run)
    score("worse")
    assert "at most 40%" in earlier.guard.promise
    assert "at most 40%" in Guard.load(earlier.save(tmp_path / "copy").folder).promise


def test_a_runs_guard_is_not_replaced_behind_its_report(home, run):
    before = files(run)
    with pytest.raises(InputError, match="guard of a run"):
        surefoot.score(home / "worse.npz", methods="vanilla").guard.save(run / "guard")
    assert files(run) == before


def test_the_same_weights_are_stored_once(tmp_path):
    images, run = write_folders(tmp_path / "images", per_class=8), tmp_path / "run"
    usual = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False, "out": run}
    for options in ({}, {"limit": 20}, {"limit": 18, "fail_if": "accuracy<=1"}, {"limit": 16}):
        surefoot.audit(colour_net(), images, **usual | options)
    copies = list(run.rglob("network-*"))
    assert len(copies) == 4 and len({each.stat().st_ino for each in copies}) == 1


def test_a_file_system_without_links_gets_copies(run, score, monkeypatch):
    def refuse(*_):
        raise PermissionError

    before = files(run)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert score("worse")[0] == 0 and files(run / "replaced" / "1") == before


def test_the_earlier_run_survives_a_stop_at_any_change(home, tmp_path, monkeypatch):
    """Every change from the chosen one on is refused, so that no handler can tidy up, as after a kill."""
    new, before = surefoot.score(home / "worse.npz", methods="vanilla"), files(home / "run")
    left = [float("inf")]

    def counted(change):
        def attempt(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise KeyboardInterrupt
            return change(*arguments, **options)

        return attempt

    for name in ("rename", "replace", "link", "unlink"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    for changes in range(0, 45, 4):
        run = shutil.copytree(home / "run", tmp_path / str(changes), ignore=shutil.ignore_patterns("cache"))
        left[0] = changes
        try:
            new.save(run)
        except KeyboardInterrupt:
            assert before in (files(run / "replaced" / "1"), {name: files(run).get(name) for name in before})
        left[0] = float("inf")
        new.save(run)
        assert files(run / "replaced" / "1") == before and Guard.load(run).promise == "No guarantee."


@pytest.mark.parametrize(
    "damage", [lambda text: text[:40], lambda text: "", lambda text: text.replace('"files": [', '"files": [[], ')]
)
def test_a_damaged_run_json_is_named_and_repeating_the_run_mends_it(run, score, damage):
    (run / "run.json").write_text(damage((run / "run.json").read_text()))
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        Results.load(run)
    assert score("worse")[0] == 0 and json.loads((run / "run.json").read_text())["files"]
    assert "at most 40%" in Guard.load(run / "replaced" / "1").promise


def test_someone_elses_run_json_is_left_alone(home, tmp_path):
    (tmp_path / "run.json").write_text('{"epochs": 3')
    with pytest.raises(InputError, match="not a surefoot run"):
        surefoot.score(home / "good.npz", out=tmp_path)


def test_a_guard_that_would_not_load_fails_its_run(tmp_path):
    """The factory sets a buffer that no checkpoint holds anew each time, so the rebuilt network gives other outputs."""
    (tmp_path / "net.py").write_text(
        "from synthetic import colour_net\n\n"
        "calls = []\n\n"
        "def build():\n"
        "    net = colour_net()\n"
        "    calls.append(1)\n"
        "    net.register_buffer('scale', net[0].weight.new_tensor(len(calls)), persistent=False)\n"
        "    net.register_forward_hook(lambda module, _, output: output * module.scale)\n"
        "    return net\n"
    )
    images = write_folders(tmp_path / "images", per_class=5)
    options = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False}
    (line,) = surefoot.audit(f"{tmp_path}/net.py:build", images, **options).failed
    assert "failed to load the guard again" in line and "other outputs" in line
    assert not surefoot.audit(colour_net(), images, **options).failed


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyError("oops"), 4, "unexpected error (KeyError"),
        (SystemExit(1), 4, "unexpected error (SystemExit"),
        (MemoryError(), 3, "out of memory"),
        (torch.OutOfMemoryError("CUDA"), 3, "out of memory"),
        (None, 3, "out of memory"),
    ],
)
def test_a_crash_never_exits_with_status_1(score, monkeypatch, error, status, words):
    def crash(*_, **__):
        raise error or torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(surefoot.api, "score", crash)
    found, said = score("good")
    assert found == status and words in said and len(said.splitlines()) == 1
