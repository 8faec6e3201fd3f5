from contextlib import contextmanager

import pytest
from synthetic import write_folders

from surefoot import progress_display
from surefoot.engine.progress import Progress

NET = """
from torch import nn

def build(num_classes=3):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))
"""

STUDY = """
methods = ["vanilla", "vanilla+temperature", "mc-dropout", "finetuned", "ensemble"]
members = 2
shifts = { noise = [0.3] }
model.name = "net.py:build"
data = { train = "train", test = "test", validation = 0.25 }
dropout = { p = 0.2, where = "activations", passes = 4 }
training = { epochs = 4, finetune_epochs = 1, batch_size = 16, learning_rate = 0.03, augment = { flip = 0.5 } }
"""


@pytest.fixture
def photos(tmp_path):
    return write_folders(tmp_path / "photos")


@pytest.fixture
def study_file(tmp_path):
    write_folders(tmp_path / "train", per_class=40, seed=1)
    write_folders(tmp_path / "test")
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.fixture
def watcher(monkeypatch):
    """Records the steps of runs, and interrupts one after `patience` reports of progress."""

    class Watcher(Progress):
        def __init__(self):
            self.steps, self.patience = [], float("inf")

        @contextmanager
        def step(self, title, images):
            self.steps.append((title, images))
            yield self.advance

        def advance(self, count):
            self.patience -= 1
            if self.patience < 0:
                self.patience = float("inf")
                raise KeyboardInterrupt

        def take(self):
            steps, self.steps = self.steps, []
            return [title for title, _ in steps]

    watching = Watcher()
    monkeypatch.setattr(progress_display, "TerminalProgress", lambda: watching)
    return watching
