"""SWAG's moments and samples against the paper's formulas, and its methods through the verbs."""

import pytest
import torch
from detection.scenes import squares
from detection.test_models import small_ssd
from pixel_toys import Threshold, audit, write_set
from synthetic import colour_net, read_metrics
from torch import nn
from torch.optim.swa_utils import update_bn

import surefoot
from surefoot import Guard, InputError
from surefoot.predictors.methods.swag import Snapshots, draw_weights, refresh_statistics


def collect(path, snapshots, rank):
    layer, moments = nn.Linear(2, 1), {}
    for step, weights in enumerate(path, 1):
        nn.utils.vector_to_parameters(weights, layer.parameters())
        Snapshots(snapshots, rank).after_step(layer, moments, step, len(path))
    return moments


def test_moments_and_samples_follow_the_papers_formulas():
    path = torch.randn(24, 3, generator=torch.Generator().manual_seed(0)).cumsum(0)
    moments, taken = collect(path, snapshots=8, rank=3), path[2::3]
    mean = taken.mean(0)
    variance = taken.square().mean(0) - mean.square()
    deviations = (taken - taken.cumsum(0) / torch.arange(1, 9)[:, None])[-3:]
    torch.testing.assert_close(moments["mean"], mean)
    torch.testing.assert_close(moments["squares"] / moments["count"], variance)
    covariances = {False: variance.diag(), True: (variance.diag() + deviations.T @ deviations / (3 - 1)) / 2}
    for low_rank, covariance in covariances.items():
        drawn = torch.stack([draw_weights(moments, seed, low_rank, scale=4) for seed in range(4000)])
        whitened = torch.linalg.solve(torch.linalg.cholesky(4 * covariance), (drawn - mean).T)
        torch.testing.assert_close(whitened.mean(1), torch.zeros(3), atol=0.06, rtol=0)
        torch.testing.assert_close(whitened.cov(), torch.eye(3), atol=0.08, rtol=0)


def test_statistics_equal_those_of_torchs_update_bn():
    ours, theirs, batches = colour_net(), colour_net(), torch.rand(3, 5, 3, 4, 4)
    refresh_statistics(ours, [ours[1]], batches)
    update_bn(batches, theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(colour_net()) and not ours[1].training


def test_a_study_trains_once_for_both_resumes_and_stores_the_drawn_networks(study_file, tmp_path, watcher):
    swag = {"epochs": 3, "snapshots": 6, "rank": 3, "samples": 2}
    settings = {"methods": ["swag", "swag-diagonal"], "shifts": "none", "swag": swag, "guard.method": "swag"}
    results = surefoot.study(study_file, out=tmp_path / "unbroken", settings=settings)
    assert [title for title in watcher.take() if title.startswith("Training network")] == [
        "Training network 1 (plain)",
        "Training network 1 (swag)",
    ]
    assert all(results.findings.estimate("accuracy", name).value > 0.7 for name in settings["methods"])
    first, second = (each.network.module for each in results.guard.pipeline.predictors)
    assert not torch.equal(first[1].running_mean, second[1].running_mean)

    watcher.patience = 4 * 5 + 7  # in the second epoch after the usual four, of five steps each
    with pytest.raises(KeyboardInterrupt):
        surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    watcher.take()
    surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    assert watcher.steps[0] == ("Training network 1 (swag)", 2 * 90)
    assert read_metrics(tmp_path / "broken") == read_metrics(tmp_path / "unbroken")

    guard = Guard.load(tmp_path / "broken", model=f"{tmp_path / 'net.py'}:build")
    torch.testing.assert_close(guard(tmp_path / "test").probs, results.guard(tmp_path / "test").probs)
    pytest.importorskip("onnxscript")
    assert "agrees with the guard" in guard.export(tmp_path / "guard.onnx")


def test_an_audit_leaves_frozen_layers_as_they_are(study_file, tmp_path):
    net, options = colour_net(), {"mean": 0, "std": 1, "shifts": "none", "methods": "swag"}
    with pytest.raises(InputError, match="swag cannot be used: it needs training images"):
        surefoot.audit(net, tmp_path / "test", **options)
    options |= {"train": tmp_path / "train"}
    with pytest.raises(InputError, match=r"Raise swag\.epochs"):
        surefoot.audit(net, tmp_path / "test", settings={"swag.epochs": 1}, **options)
    settings = {"swag": {"epochs": 3, "samples": 2}, "training.freeze": ["0", "1"]}
    for predictor in surefoot.audit(net, tmp_path / "test", settings=settings, **options).guard.pipeline.predictors:
        torch.testing.assert_close(predictor.network.module[:2].state_dict(), net[:2].state_dict(), atol=0, rtol=0)
        assert not torch.equal(predictor.network.module[8].weight, net[8].weight)


def test_a_segmenter_and_a_detector_are_drawn_too(tmp_path):
    write_set(tmp_path / "train", seed=20)
    write_set(tmp_path / "test")
    settings = {"swag": {"epochs": 2, "samples": 2}, "training.batch_size": 2}
    results = audit(Threshold(), tmp_path / "test", train=tmp_path / "train", methods="swag", settings=settings)
    assert results.findings.estimate("miou", "swag").value > 0.7
    train, test = squares(tmp_path / "a"), squares(tmp_path / "b", 6, (66, 48))
    options = {"classes": ["__background__", "red", "green"], "shifts": "none", "progress": False}
    results = surefoot.audit(small_ssd(), test, train=train, methods="swag", settings=settings, **options)
    first, second = (next(each.network.module.parameters()) for each in results.guard.pipeline.predictors)
    assert not torch.equal(first, second) and results.findings.estimate("map", "swag").defined
