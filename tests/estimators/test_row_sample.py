import pytest
import torch

from surefoot.core import row_sample
from surefoot.core.predictions import LabelledPredictions
from surefoot.core.seeds import derive, image_seeds


@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_the_rows_with_the_lowest_seeds_are_kept_however_they_come(monkeypatch, batch):
    monkeypatch.setattr(row_sample, "_MOST_ROWS", 40)
    numbers = torch.arange(500)
    rows = LabelledPredictions(
        numbers[:, None].float().expand(-1, 3),
        labels=numbers,
        blocks=numbers % 5,
        seeds=image_seeds(0, map(str, range(500))),
    )
    sample = row_sample.RowSample()
    for places in torch.randperm(500, generator=torch.Generator().manual_seed(batch)).split(batch):
        sample.add(rows.select(places))
    kept = sample.rows()
    assert sorted(kept.labels.tolist()) == sorted(sorted(range(500), key=lambda number: derive(0, number))[:40])
    assert kept.logits[:, 2].tolist() == kept.labels.tolist()
