import pytest
import torch

from surefoot.core.pipeline import Output, Rows
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS


def claims(count, slope, classes=1):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(count, generator=generator) * 2
    hits = (torch.rand(count, generator=generator) < (slope * scores - 1).sigmoid()).long()
    numbers = torch.arange(count)
    return Rows(torch.stack([0 * scores, scores], 1), hits, numbers % 50, numbers * 7919, numbers % classes)


def test_platt_equals_scikit_learns():
    from sklearn.calibration import _sigmoid_calibration

    rows = claims(500, 0.5)
    slope, offset = _sigmoid_calibration(rows.logits[:, 1].double().numpy(), rows.labels.numpy())
    assert CALIBRATORS["platt"](rows).tensors["line"].tolist() == pytest.approx([-slope, -offset], abs=1e-4)


@pytest.mark.parametrize("name", ["temperature", "platt", "isotonic"])
@pytest.mark.parametrize("slope", [1, -1])
def test_the_order_within_a_class_is_kept_even_where_scores_mislead(name, slope):
    rows = claims(900, slope, classes=3)
    stage = CALIBRATORS[name](Rows(**vars(rows) | {"grades": rows.labels * 0.8}))
    assert "3 of 3 classes" in stage.summary
    scores = torch.linspace(-8, 8, 200)
    for label in range(4):
        logits = stage.apply(Output(torch.stack([0 * scores, scores], 1), torch.full((200,), label))).logits
        assert ((logits[:, 1] - logits[:, 0]).diff() > 0).all()
