"""Early layers' spreads: where they are found, what they are, and that they reach a guard."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot.calibration.shift_aware import ShiftAware
from surefoot.core.predictions import LabelledPredictions
from surefoot.models.features import WithFeatures, early_layers, recording_channel_stds
from surefoot.models.lenet import LeNet5
from surefoot.predictors.sampling.sampler import Sampler


def wide_net(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 40, 3), nn.ReLU(), nn.Dropout2d(0.2), nn.Conv2d(40, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)).eval()


def test_wide_maps_and_tokens_are_watched_but_not_narrow_maps_or_vectors():
    tokens = nn.Sequential(nn.Flatten(2), nn.Linear(64, 32), nn.Linear(32, 32), nn.Flatten(), nn.Linear(192, 3))
    assert early_layers(wide_net(), torch.rand(2, 3, 8, 8)) == ("3",)
    assert early_layers(tokens, torch.rand(2, 6, 8, 8)) == ("1",)
    assert early_layers(LeNet5(), torch.rand(2, 1, 28, 28)) == ()


def test_spreads_are_standard_deviations_and_zero_for_a_layer_that_did_not_run():
    layers, maps, tokens = (
        [nn.Conv2d(40, 1, 1), nn.Linear(33, 1), nn.Linear(33, 1)],
        torch.rand(2, 40, 3, 5),
        torch.rand(2, 7, 33),
    )
    with recording_channel_stds(layers, maps) as channel_stds:
        layers[0](maps), layers[1](tokens)
    expected = [maps.numpy().std((2, 3))[:, :32], tokens.numpy().std(1)[:, :32], np.zeros((2, 32))]
    np.testing.assert_allclose(torch.stack(channel_stds), expected, rtol=1e-5)


def test_sampling_keeps_its_optimisations_and_gives_the_spreads_with_dropout_off():
    net, images = wide_net(), torch.rand(3, 3, 8, 8)
    sampler = Sampler(watched := WithFeatures(net, net[-1], [net[3]]), 3)
    plain, *sampled = sampler(images, torch.arange(3), plain_first=True)
    torch.testing.assert_close(plain["channel_stds"][0], watched(images)["channel_stds"])
    assert sampler.optimisations.replayed
    assert all("channel_stds" not in each for each in sampled)


def test_a_shift_that_only_the_spreads_show_lowers_the_confidence():
    torch.manual_seed(0)
    families, logits = torch.arange(2000) // 1000, 3 * torch.randn(2000, 5)
    labels = (logits / (1 + 9 * families[:, None])).softmax(1).multinomial(1)[:, 0]
    channel_stds = (0.3 * torch.randn(2000, 2, 32) + 0.5 * families[:, None, None] * torch.randn(2, 32)).exp()
    blind = LabelledPredictions(
        logits,
        labels=labels,
        blocks=torch.arange(2000) % 50,
        seeds=torch.arange(2000),
        downsampled=torch.rand(2000, 49),
        shift_family=families,
    )

    def overconfidence(rows):
        confidence, answers = ShiftAware().fitted_to(rows).apply(rows).logits.softmax(1).max(1)
        return (confidence - (answers == labels).float())[1000:].mean()

    assert abs(overconfidence(replace(blind, channel_stds=channel_stds))) < 0.04 < 0.15 < overconfidence(blind)


@pytest.mark.parametrize("method", ["ensemble+shift-aware", "dropout-inference+shift-aware"])
def test_a_guard_reads_them_after_loading_and_exports_them(tmp_path, method):
    pytest.importorskip("onnxscript")
    for seed in (0, 1):
        torch.save(wide_net(seed).state_dict(), tmp_path / f"{seed}.pt")
    images, weights = torch.rand(70, 3, 8, 8), sorted(tmp_path.glob("*.pt"))
    options = {"methods": method, "guard": method, "shifts": "none", "passes": 2, "mean": 0.5, "std": 0.2}
    data, run = TensorDataset(images, torch.arange(70) % 3), tmp_path / "run"
    made = surefoot.audit(wide_net(), data, weights=weights, out=run, progress=False, **options).guard
    loaded = surefoot.Guard.load(run, wide_net())
    assert "texture/whitening" in loaded.pipeline.stages[0].tensors
    torch.testing.assert_close(loaded(images).confidence, made(images).confidence)
    if method.startswith("ensemble"):
        loaded.export(tmp_path / "guard.onnx", check=images[:5])  # which compares the graph with the guard
