"""Predict, export and compare replace only their own unchanged result for the same inputs, unless told to."""

import os

import numpy as np
import pytest
from detection.scenes import results_of, truth_of, written
from synthetic import logits_and_labels

import surefoot
from surefoot import Guard
from surefoot.cli import main


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("overwriting")
    for seed, name in enumerate("abc"):
        logits, labels = logits_and_labels(100, classes=3, seed=seed)
        np.savez(home / f"{name}.npz", logits=logits, labels=labels)
        surefoot.score(home / f"{name}.npz", methods="vanilla", out=home / name)
    truth = written(home / "truth.json", truth_of([(n, 1, [0, 0, 9, 9]) for n in range(0, 40, 2)], 40))
    for name, least in (("boxes", 0.5), ("other-boxes", 0.7)):
        boxes = results_of((n, 1, [0, 0, 9, 9], least + (n % 7 + 3 * (n % 2 == 0)) / 40) for n in range(40))
        surefoot.score(written(home / f"{name}.json", boxes), truth, methods="vanilla+platt", out=home / name)
    return home


@pytest.mark.parametrize(
    ("command", "other"),
    [
        ("predict a a.npz --csv", "predict a b.npz --csv"),
        ("predict a a.npz --json", "predict a b.npz --json"),
        ("export boxes --json", "export other-boxes --json"),
        ("compare a b --out", "compare a c --out"),
    ],
)
def test_only_an_unchanged_result_for_the_same_inputs_is_replaced(home, tmp_path, monkeypatch, capsys, command, other):
    monkeypatch.chdir(home)
    file = tmp_path / "result"

    def status(line, *flags):
        return main([*line.split(), str(file), *flags])

    assert status(command) == status(command) == 0
    first = file.read_bytes()
    assert status(other) == 2 and "--overwrite" in capsys.readouterr().err and file.read_bytes() == first
    times, edited = file.stat(), first.replace(b"0", b"1", 1)
    file.write_bytes(edited)
    assert status(command) == 2
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # as some tools do
    assert status(command) == 2 and file.read_bytes() == edited
    assert status(other, "--overwrite") == 0 and file.read_bytes() not in (first, edited)
    assert list(tmp_path.iterdir()) == [file]


def test_new_inputs_under_the_old_name_are_other_inputs(home, tmp_path):
    command = ["predict", str(home / "a"), str(tmp_path / "today.npz"), "--csv", str(tmp_path / "answers.csv")]
    for name, expected in (("a", 0), ("b", 2)):
        (tmp_path / "today.npz").write_bytes((home / f"{name}.npz").read_bytes())
        os.utime(tmp_path / "today.npz", (expected, expected))
        assert main(command) == expected


def test_it_is_decided_before_any_work_and_again_after_it(home, tmp_path, monkeypatch):
    file, answer_all, calls = written(tmp_path / "a.json", "mine"), Guard.answer_all, []

    def edit_meanwhile(*arguments):
        calls.append(file.write_text("mine"))
        return answer_all(*arguments)

    monkeypatch.setattr(Guard, "answer_all", edit_meanwhile)
    command = ["predict", str(home / "a"), str(home / "a.npz"), "--json", str(file)]
    assert main([*command, "--csv", str(tmp_path / "a.csv")]) == 2 and not calls and list(tmp_path.iterdir()) == [file]
    file.unlink()
    assert main(command) == 2 and calls and file.read_text() == "mine"


def test_an_input_is_never_overwritten(home):
    before = (home / "a.npz").read_bytes()
    assert main(["predict", str(home / "a"), str(home / "a.npz"), "--csv", str(home / "a.npz"), "--overwrite"]) == 2
    assert (home / "a.npz").read_bytes() == before
