"""Digests and stored entries, which guards' ids and files rest on, for tensors of every type and layout."""

import pytest
import torch

from surefoot.core.digest import digest
from surefoot.core.storage import Entry, read_entry, write_entry

GRID = torch.arange(12.0).view(3, 4)
TENSORS = {
    "plain": GRID,
    "shared": GRID[1],
    "strided": GRID.T,
    "column": GRID[:, 1],
    "scalar": torch.tensor(2.5, dtype=torch.float64),
    "empty": torch.zeros(0, 6),
    "flags": GRID > 4,
    "half": GRID.half(),
    "learned": torch.nn.Parameter(GRID.clone()),
}
BFLOAT16 = {"matrix of bfloat16": GRID.bfloat16().T, "scalar of bfloat16": torch.tensor(1.5, dtype=torch.bfloat16)}


def test_a_digest_keeps_its_value():
    assert digest(TENSORS, BFLOAT16, None, True, 1, 0.5, "a", b"b") == "23dc7e85d663210e47085ef7cc8cfdae"


@pytest.mark.parametrize("tensors", [TENSORS, TENSORS | BFLOAT16])
def test_an_entry_is_read_as_it_was_written(tmp_path, tensors):
    write_entry(tmp_path / "entry", Entry(tensors, {"note": 1}))
    found = read_entry(tmp_path / "entry")
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0)
    assert found.info == {"note": 1}
