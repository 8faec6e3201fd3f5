import random
import re
import shutil
import signal
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from synthetic import logits_and_labels, write_folders

import surefoot

if sys.platform == "win32":
    pytest.skip("needs fork and signals", allow_module_level=True)

from processes import Command, copy_run, fill_disk_at, kill_at_change, signal_after

NET = """
from torch import nn

def build(num_classes=3):
    layers = [nn.Conv2d(3, 4, 3, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, num_classes))
"""

STUDY = """
methods = ["vanilla", "vanilla+temperature", "mc-dropout"]
shifts = { noise = [0.3] }
model.name = "net.py:build"
data = { train = "train", test = "test", validation = 0.25 }
dropout = { p = 0.2, where = "activations", passes = 2 }
training = { epochs = 5, batch_size = 15, learning_rate = 0.03, augment = { flip = 0.5 } }
"""
EPOCH = 45  # images
FITTING = "Held-out images"  # is only the first part of its job


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    write_folders(root / "train", seed=1)
    write_folders(root / "test", per_class=10)
    (root / "net.py").write_text(NET)
    (root / "study.toml").write_text(STUDY)

    def start(out, fault=None, *more):
        return Command(["study", root / "study.toml", "--out", out, *more], fault)

    ending = start(root / "run").wait()
    assert ending.status == 0, ending.message
    return SimpleNamespace(start=start, folder=root / "run", ending=ending, metrics=metrics(root / "run"))


def metrics(folder):
    return (folder / "metrics.csv").read_bytes()


def files(folder):
    """The report, its tables and the guard's manifest, without the run's path, which their commands hold."""
    paths = [path for path in (*folder.glob("[!.]*"), *folder.glob("guard/*.json")) if path.is_file()]
    run = re.compile(re.escape(bytes(folder.parent)) + rb"/\w+")
    return {path.name: run.sub(b"RUN", path.read_bytes()) for path in paths}


def assert_nothing_repeated(endings):
    """No step begins again once it has ended, and a training goes back by one epoch at most."""
    ended, left = set(), {}
    for kind, title, *numbers in (event for ending in endings for event in ending.events):
        if kind == "begin":
            assert title not in ended or title.startswith(FITTING)
            assert not title.startswith("Training") or numbers[0] <= left.get(title, numbers[0]) + EPOCH
            left[title] = numbers[0]
        elif kind == "advance":
            left[title] -= numbers[0]
        elif kind == "end":
            ended.add(title)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_study_that_is_stopped_again_and_again_ends_with_the_same_figures(unbroken, tmp_path, number):
    moments = random.Random(number)
    endings = [
        unbroken.start(tmp_path, partial(signal_after, moment * unbroken.ending.cpu_seconds, number)).wait()
        for moment in sorted(moments.uniform(0.1, 0.5) for _ in range(4))
    ]
    stopped = -number if number == signal.SIGKILL else 130
    assert {ending.status for ending in endings} - {0} == {stopped}
    endings.append(unbroken.start(tmp_path).wait())
    assert metrics(tmp_path) == unbroken.metrics
    assert files(tmp_path)["guard.json"] == files(unbroken.folder)["guard.json"]
    assert_nothing_repeated(endings)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_kill_while_the_marker_or_a_checkpoint_is_written_leaves_a_run(unbroken, tmp_path):
    endings = [unbroken.start(tmp_path, partial(kill_at_change, tmp_path, 0)).wait()]
    assert list(tmp_path.glob(".run.json.*")) and not (tmp_path / "run.json").exists()
    endings.append(unbroken.start(tmp_path, partial(kill_at_change, tmp_path / "cache", 6)).wait())
    assert list(tmp_path.glob("cache/*.partial")) and endings[-1].begun[-1].startswith("Training")
    endings.append(unbroken.start(tmp_path).wait())
    assert metrics(tmp_path) == unbroken.metrics
    assert_nothing_repeated(endings)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_kill_while_a_report_is_replaced_never_mixes_two_runs(unbroken, tmp_path):
    copy_run([unbroken.folder, tmp_path / "new"])
    new = files(tmp_path / "new")
    old = files(surefoot.score(*logits_and_labels(50), methods="vanilla", out=tmp_path / "old").folder)
    assert old["guard.json"] != new["guard.json"]
    for changes in (0, 1, len(old) - 3, len(old), len(old) + len(new) - 4):
        out = shutil.copytree(tmp_path / "old", tmp_path / str(changes))
        ending = Command([unbroken.folder, out], partial(kill_at_change, out, changes), copy_run).wait()
        assert ending.status == -signal.SIGKILL
        left = files(out)
        assert left.items() <= old.items() or left.items() <= new.items()
        assert "findings.safetensors" not in left or left in (old, new)
    copy_run([unbroken.folder, out])
    assert files(out) == new


def test_a_full_disk_is_named_and_loses_nothing(unbroken, tmp_path):
    # The first limit takes checkpoints but neither the scratch file nor an evaluation; the second takes no report.
    largest = max(path.stat().st_size for path in (unbroken.folder / "cache").iterdir())
    endings = [unbroken.start(tmp_path, partial(fill_disk_at, size)).wait() for size in (10_000, largest)]
    for ending, place in zip(endings, (tmp_path / "cache", tmp_path), strict=True):
        assert ending.status == 2
        assert ending.message.startswith(f"surefoot: {place} cannot be written") and "make room" in ending.message
    assert ["end", "Training network 1 (plain)"] in endings[0].events
    endings.append(unbroken.start(tmp_path).wait())
    assert endings[-1].begun == []
    assert metrics(tmp_path) == unbroken.metrics
    assert_nothing_repeated(endings)

    before = files(tmp_path)
    assert unbroken.start(tmp_path, partial(fill_disk_at, largest), "--set", "title=Other").wait().status == 2
    assert files(tmp_path) == before
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("damage", ["cut", "header", "number"])
def test_only_a_damaged_entry_is_redone(unbroken, tmp_path, damage):
    out = shutil.copytree(unbroken.folder, tmp_path / "run")
    weights = min(path for path in (out / "cache").iterdir() if b"best." in path.read_bytes())
    whole = weights.read_bytes()
    flipped = whole[:-200] + bytes([whole[-200] ^ 64]) + whole[-199:]
    weights.write_bytes({"cut": whole[:-9], "header": whole.replace(b"info", b"inf0"), "number": flipped}[damage])
    (redone,) = unbroken.start(out).wait().begun
    assert redone.startswith("Training")
    assert metrics(out) == unbroken.metrics


def test_a_second_run_waits_for_the_folder_and_takes_over_when_the_first_dies(unbroken, tmp_path):
    first = unbroken.start(tmp_path).until("Clean test images")
    first.signal(signal.SIGSTOP)
    try:
        others = [unbroken.start(tmp_path).until("Waiting for another run") for _ in range(2)]
    finally:
        first.signal(signal.SIGKILL)
    first.wait()
    endings = [other.wait() for other in others]
    assert [ending.status for ending in endings] == [0, 0]
    worked, idle = sorted((ending.begun[1:] for ending in endings), key=len, reverse=True)
    assert not idle and not any(title.startswith("Training") for title in worked)
    assert metrics(tmp_path) == unbroken.metrics
