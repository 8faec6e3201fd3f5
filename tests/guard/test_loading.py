"""What loading a guard checks, what that costs, and what a fork leaves of a guard."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pixel_toys import audit
from synthetic import colour_net, logits_and_labels, write_folders
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot import Guard, InputError
from surefoot.core.storage import entry_bytes, read_entry
from surefoot.guard import weights


def rewrite(guard, part, change):
    """Alter one file of a guard's folder, and give it the right checksums."""
    manifest = json.loads((guard / "guard.json").read_text())
    entry = read_entry(guard / manifest["files"][part])
    change(entry)
    content = entry_bytes(entry)
    manifest["files"][part] = part.replace(".", f"-{hashlib.sha256(content).hexdigest()[:16]}.")
    (guard / manifest["files"][part]).write_bytes(content)
    (guard / "guard.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("fault", ["shape", "missing"])
def test_tensors_that_do_not_fit_their_stage_are_named_on_loading(tmp_path, with_model, fault):
    if with_model:
        results = audit(colour_net(), write_folders(tmp_path / "set"), guard="vanilla+vector")
    else:
        results = surefoot.score(*logits_and_labels(200), methods="vanilla", guard="vanilla+vector")
    results.guard.save(tmp_path / "guard")

    def damage(entry):
        own = entry.info[0]["tensors"]
        entry.tensors.update({key: torch.ones(7) for key in own.values()}) if fault == "shape" else own.clear()

    rewrite(tmp_path / "guard", "stages.safetensors", damage)
    with pytest.raises(InputError, match=r"stage 'vector' is damaged .* repeat the run"):
        Guard.load(tmp_path / "guard", colour_net() if with_model else None)


class Pooled(nn.Module):
    """It notes the largest image that any copy of it is shown."""

    largest = 0

    def __init__(self, only=None, activation=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.only, self.activation = nn.Conv2d(1, 3, 4, stride=4), only, activation

    def forward(self, images):
        Pooled.largest = max(Pooled.largest, images.shape[-1])
        assert self.only in (None, images.shape[-1])
        return self.activation(self.conv(images)).mean((2, 3))


def large_guard(folder, model):
    images = torch.rand(6, 1, 600, 600, generator=torch.Generator().manual_seed(0))
    audit(model, TensorDataset(images, torch.arange(6) % 3), guard="vanilla").guard.save(folder)


def test_a_guard_of_large_images_is_checked_on_a_small_one(tmp_path, monkeypatch):
    large_guard(tmp_path / "new", Pooled())
    with monkeypatch.context() as format_1:
        format_1.setattr(weights, "small_shape", lambda shape: shape)
        large_guard(tmp_path / "old", Pooled())
    rewrite(tmp_path / "old", "network-0.safetensors", lambda entry: entry.tensors.pop("check/shape"))
    for name in ("new", "old"):
        Pooled.largest = 0
        Guard.load(tmp_path / name, Pooled())
        assert Pooled.largest == 256
        with pytest.raises(InputError, match="other outputs"):
            Guard.load(tmp_path / name, Pooled(activation=torch.sigmoid))


def test_a_network_that_takes_only_large_images_is_checked_on_one(tmp_path):
    large_guard(tmp_path, Pooled(only=600))
    assert len(Guard.load(tmp_path, Pooled(only=600))(torch.rand(1, 1, 600, 600))) == 1


def test_a_swinv2_guard_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"image_size": 12, "patch_size": 2, "embed_dim": 4, "window_size": 3, "pretrained_window_sizes": [6]}
    config = transformers.Swinv2Config(depths=[1], num_heads=[1], num_labels=3, initializer_range=1.0, **sizes)
    transformers.Swinv2ForImageClassification(config).save_pretrained(tmp_path / "model")
    images = write_folders(tmp_path / "set", per_class=4)
    results = audit(f"hf:{tmp_path / 'model'}", images, size=12, out=tmp_path / "run")
    loaded = Guard.load(tmp_path / "run")
    assert loaded.manifest.architecture.config["pretrained_window_sizes"] == [6] and not results.failed
    torch.testing.assert_close(loaded(images).probs, results.guard(images).probs)


FORKING = """
import multiprocessing, threading
import torch
from pixel_toys import audit
from synthetic import colour_net

torch.set_num_threads(2)
images = torch.rand(12, 3, 96, 96)
guard = audit(colour_net(), torch.utils.data.TensorDataset(images, torch.arange(12) % 3)).guard
expected, done = guard(images), threading.Event()


def keep_busy():
    while not done.is_set():
        guard(images).name


def child():
    answers = guard(images)
    assert answers.name == expected.name and torch.allclose(answers.probs, expected.probs, atol=1e-4)


threading.Thread(target=keep_busy).start()
try:
    for _ in range(3):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
        print(process.exitcode)
        process.kill()
finally:
    done.set()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_use_a_guard_that_another_thread_was_using_at_the_fork():
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, cwd=tests, timeout=300)
    assert done.stdout.split() == ["0"] * 3, done.stderr
