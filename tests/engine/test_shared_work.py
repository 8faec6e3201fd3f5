"""What a run skips or remembers changes none of its figures."""

import pytest
import torch
from synthetic import logits_and_labels

import surefoot
from surefoot.data.spool import Spool
from surefoot.tasks.classification.task import Classification


def test_reading_only_the_sampled_rows_and_searching_once_change_nothing(monkeypatch):
    monkeypatch.setattr("surefoot.core.row_sample._MOST_ROWS", 150)
    known, unknown = logits_and_labels(400, classes=10), logits_and_labels(400, classes=10, sharpness=0.5, seed=1)

    def figures():
        results = surefoot.score(*known, ood=unknown[0], methods="vanilla+temperature+gate", max_error=0.3)
        assert results.guard.pipeline.stages[1].tensors
        return [row["value"] for row in results.rows()]

    quick = figures()
    monkeypatch.setattr(Classification, "one_row_per_image", False)
    monkeypatch.setattr(Spool, "put", lambda *_: None)
    assert quick == pytest.approx(figures(), abs=1e-6, nan_ok=True)


def test_many_classes_give_the_same_figures_in_either_layout():
    logits, labels = logits_and_labels(300, classes=300, sharpness=2)
    by_row, by_class = surefoot.Scorer(), surefoot.Scorer()
    by_row.update(logits=logits, labels=labels)
    by_class.update(logits=logits.T.contiguous().T, labels=labels)
    assert by_row.compute() == pytest.approx(by_class.compute(), abs=1e-5)
    assert by_row.compute()["nll"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
