"""One table of sources serves every task, and a guard builds its network through it."""

import pytest
import torch
from synthetic import colour_net, write_folders
from torch import nn

import surefoot
from surefoot.core.images import Preprocess
from surefoot.models import registry
from surefoot.models.loaded import LoadedModel, ModelSource
from surefoot.models.options import ModelOptions


def test_a_new_source_is_one_entry_and_its_guard_loads_without_the_model(tmp_path, monkeypatch):
    calls = []

    def load(name, options):
        calls.append((name, options.pretrained, options.arguments))
        network = colour_net()
        if not options.pretrained:
            nn.init.zeros_(network[8].weight)
        return LoadedModel(network, options.pretrained, preprocess=Preprocess(channels=3), knows_normalisation=True)

    source = ModelSource("zoo:NAME", r"zoo:(.+)", load, storable=r"zoo:\w+")
    monkeypatch.setattr(registry, "SOURCES", [*registry.SOURCES, source])
    photos, settings = write_folders(tmp_path / "photos", 20), {"model": {"arguments": {"depth": 2, "cache_dir": "x"}}}
    results = surefoot.audit(
        "zoo:small", photos, methods="vanilla", shifts="none", settings=settings, out=tmp_path / "run"
    )
    loaded = surefoot.Guard.load(tmp_path / "run")
    assert calls[0] == ("small", True, {"depth": 2, "cache_dir": "x"})
    assert calls[-1] == ("small", False, {"depth": 2})
    torch.testing.assert_close(loaded(photos).probs, results.guard(photos).probs)


def test_every_torchvision_name_gets_the_family_that_torchvision_lists_it_under():
    from torchvision import models

    for family, module in {
        "classifier": models,
        "segmenter": models.segmentation,
        "detector": models.detection,
    }.items():
        assert {registry.family_of(f"torchvision:{name}") for name in models.list_models(module)} == {family}


@pytest.mark.parametrize("name", ["hf:a/b", "timm:hf-hub:a/b", "timm:local-dir:..", "unet.onnx", "unet.py:build", ""])
def test_a_guard_builds_no_name_that_reads_a_file_or_runs_code(name):
    assert not registry.is_storable(name)


def test_a_file_that_is_called_unet_is_not_taken_for_the_built_in_one():
    stored = registry.stored_architecture(ModelOptions(name="unet.onnx"), nn.Identity())
    assert (stored.options.name, stored.options.channels) == ("", None)


def test_a_source_without_detectors_is_refused_with_those_that_have_them():
    with pytest.raises(surefoot.InputError, match=r"does not name a detector.*hf:NAME, torchvision:NAME, file.py"):
        registry.load_detector(ModelOptions(name="timm:resnet18"))
