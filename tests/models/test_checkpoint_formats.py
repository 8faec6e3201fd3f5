"""Whatever torch.save wrote is loaded, and none of the code in it is run."""

import argparse
import collections
import enum

import numpy as np
import pytest
import torch
from colour_toys import FLOATS, NLL, Colours, audit

from surefoot import InputError
from surefoot.data.torch_files import read_torch_file


class Estimator(enum.Enum):
    FIT = 1


class WritesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def blank():
    model = Colours()
    model.conv.weight.data.zero_()
    return model


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_any_format_and_protocol(tmp_path, zipped, protocol):
    company = {
        "arguments": argparse.Namespace(rate=np.float32(0.1), steps=np.arange(3), tags={"a"}, raw=b"\xff"),
        "history": {Estimator.FIT: collections.deque([1.0]), "counts": collections.defaultdict(list, a=[1])},
        "whole": torch.nn.Linear(1, 1),
        "callback": WritesFile(tmp_path / "written"),
    }
    content = {"net": dict(Colours().named_parameters()), **company}
    torch.save(content, tmp_path / "net.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert audit(blank(), weights=tmp_path / "net.pt")["nll"] == pytest.approx(NLL, 1e-4)
    assert not (tmp_path / "written").exists()


def test_a_profilers_counters_and_a_tuple_around_the_weights(tmp_path):
    counters = {name: torch.zeros(1) for name in ("total_ops", "conv.total_params", "conv.__flops__")}
    torch.save((Colours().state_dict() | counters, 12), tmp_path / "net.pt")
    assert audit(blank(), weights=tmp_path / "net.pt")["nll"] == pytest.approx(NLL, 1e-4)
    profiled = blank()
    profiled.register_buffer("total_flops", torch.zeros(1))
    assert audit(profiled, weights=tmp_path / "net.pt")["nll"] == pytest.approx(NLL, 1e-4)


def test_tensors_of_every_kind_come_back_equal(tmp_path):
    plain = torch.arange(12.0).view(3, 4)
    marked = plain.clone()
    marked.note = "an attribute"
    tensors = [plain.T[1:], plain.bfloat16(), plain.to(torch.uint16), plain > 3, plain.to_sparse(), marked]
    torch.save(tensors, tmp_path / "all.pt")
    torch.testing.assert_close(read_torch_file(tmp_path / "all.pt"), tensors)


def test_a_torchscript_program_is_not_loaded_as_weights(tmp_path):
    torch.jit.trace(Colours(), FLOATS).save(tmp_path / "net.pt")
    with pytest.raises(InputError, match="no checkpoint that can be read safely"):
        audit(blank(), weights=tmp_path / "net.pt")
