from dataclasses import replace

import pytest
import torch

from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.predictions import LabelledPredictions, Predictions


def claims(count, slope, classes=1):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(count, generator=generator) * 2
    hits = (torch.rand(count, generator=generator) < (slope * scores - 1).sigmoid()).long()
    numbers = torch.arange(count)
    return LabelledPredictions(
        torch.stack([0 * scores, scores], 1),
        labels=hits,
        blocks=numbers % 50,
        seeds=numbers * 7919,
        top_label=numbers % classes,
    )


@pytest.mark.parametrize(("count", "true_slope"), [(500, 0.5), (500, 4), (30, 100)])
def test_platt_equals_scikit_learns(count, true_slope):
    from sklearn.calibration import _sigmoid_calibration

    rows = claims(count, true_slope)
    slope, offset = _sigmoid_calibration(rows.logits[:, 1].double().numpy(), rows.labels.numpy())
    assert CALIBRATORS["platt"]().fitted_to(rows).tensors["line"].tolist() == pytest.approx([-slope, -offset], abs=1e-3)


@pytest.mark.parametrize("scale", [0, 1, 100])
def test_platt_gives_the_base_rate_where_scores_mislead_or_are_equal(scale):
    rows = claims(500, -1)
    rows = replace(rows, logits=rows.logits * scale + torch.tensor([0, 2.0]))
    stage = CALIBRATORS["platt"]().fitted_to(rows)
    assert stage(rows).logits.softmax(1)[:, 1].mean() == pytest.approx(rows.labels.float().mean().item(), abs=1e-3)
    assert stage.tensors["line"][0] == pytest.approx(1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["temperature", "platt", "isotonic"])
def test_a_common_class_gets_the_map_that_it_would_get_alone(name):
    rows = claims(900, 0.5, classes=3)
    alone = rows.select(rows.top_label == 1)
    stage = CALIBRATORS[name]().fitted_to(replace(rows, iou_targets=rows.labels * 0.8))
    torch.testing.assert_close(
        stage(alone).logits, CALIBRATORS[name]().fitted_to(alone)(alone).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["temperature", "platt", "isotonic"])
@pytest.mark.parametrize("slope", [1, -1])
def test_the_order_within_a_class_is_kept_even_where_scores_mislead(name, slope):
    rows = claims(900, slope, classes=3)
    stage = CALIBRATORS[name]().fitted_to(LabelledPredictions(**vars(rows) | {"iou_targets": rows.labels * 0.8}))
    assert "3 of 3 classes" in stage.summary
    scores = torch.linspace(-8, 8, 200)
    for label in range(4):
        logits = stage.apply(Predictions(torch.stack([0 * scores, scores], 1), torch.full((200,), label))).logits
        assert ((logits[:, 1] - logits[:, 0]).diff() > 0).all()
