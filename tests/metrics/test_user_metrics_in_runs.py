"""Registered metrics under shifts, on masks and boxes, on a GPU, and on a cluster."""

import os

import pytest
import torch
from detection.scenes import squares, written
from engine.test_cluster import running, two_forked_workers_on_loopback  # noqa: F401  (fixtures)
from pixel_toys import Threshold, audit, write_set
from simulated_gpu import simulated_gpu, waits
from synthetic import colour_net, write_folders

import surefoot
from surefoot import metrics

PLUGIN = """
import surefoot

@surefoot.register_metric("sure-of")
def sure_of(confidence):
    return confidence
"""


@pytest.fixture
def doubles():
    """Two metrics that must equal built-in ones, in each of the two forms."""
    surefoot.register_metric("each")(lambda correct: correct)
    surefoot.register_metric("whole")(lambda confidence: confidence.mean())


def assert_doubles(results, conditions):
    values = {(row["method"], row["shift"], row["metric"]): row["value"] for row in results.rows()}
    for method in results.methods:
        for shift in conditions:
            assert values[method, shift, "each"] == pytest.approx(values[method, shift, "accuracy"])
            assert values[method, shift, "whole"] == pytest.approx(values[method, shift, "confidence"], abs=1e-5)
            assert 0 <= values[method, shift, "smooth_ece"] <= 1


@pytest.mark.usefixtures("doubles")
def test_every_method_and_shift_of_a_segmenter(tmp_path):
    write_set(tmp_path)
    results = audit(Threshold(), tmp_path, methods="vanilla,vanilla+temperature", shifts="rotation=20")
    assert_doubles(results, ("none", "rotation"))


@pytest.mark.usefixtures("doubles")
def test_boxes_have_no_probabilities(tmp_path):
    surefoot.register_metric("top")(lambda probs: probs.amax(1))
    scores = [0.55 + 0.04 * n for n in range(10)]
    boxes = [
        {
            "image_id": n,
            "category_id": (1, 3)[n % 2],
            "bbox": [10 + 2 * n, 8 + n, 16, 16 if n % 3 else 2],
            "score": score,
        }
        for n, score in enumerate(scores)
    ]
    with pytest.warns(UserWarning, match="'top' is left out: it needs probs"):
        results = surefoot.score(written(tmp_path / "boxes.json", boxes), squares(tmp_path / "set"), methods="vanilla")
    assert_doubles(results, ["none"])
    assert results["smooth_ece"] == pytest.approx(metrics.smooth_ece(scores, [n % 3 > 0 for n in range(10)]), abs=1e-5)


@pytest.mark.usefixtures("doubles")
def test_they_add_no_wait_for_a_gpu_to_a_batch():
    logits, masks = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8)).index_fill_(1, torch.tensor(0), 255)
    added = []
    with simulated_gpu() as device:
        for names in (["accuracy", "confidence"], ["accuracy", "confidence", "each", "whole"]):
            scorer = surefoot.Scorer(metrics=names)
            scorer.update(logits.to(device), masks)
            before = waits.total()
            scorer.update(logits.to(device), masks)
            added.append(waits.total() - before)
        found = scorer.compute()
    assert added[0] == added[1]
    assert (found["each"], found["whole"]) == pytest.approx((found["accuracy"], found["confidence"]))


@pytest.mark.usefixtures("doubles")
def test_a_cluster_runs_those_of_a_notebook_and_of_a_file(running, tmp_path):  # noqa: F811
    here = os.getpid()
    surefoot.register_metric("elsewhere")(lambda correct: os.getpid() != here)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    results = audit(
        colour_net(),
        write_folders(tmp_path / "photos", 5),
        shifts="noise=0.1",
        cluster=running.scheduler_address,
        plugins=tmp_path / "plugin.py",
        fail_if="sure-of>0",
    )
    assert_doubles(results, ("none", "noise"))
    assert results.estimate("elsewhere", shift="noise", strength=0.1).value == 1
    assert results["sure-of"] == pytest.approx(results["confidence"]) and results.failed
