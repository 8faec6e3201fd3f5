import argparse
import pathlib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from surefoot.core.errors import InputError
from surefoot.models.lenet import LeNet5
from surefoot.models.options import ModelOptions
from surefoot.models.weights import load_members
from surefoot.tasks.classification.opening import open_classifier


class AttributeDict(dict):
    """As Lightning keeps hyper-parameters."""


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def saved(folder, content, name="weights.pt"):
    torch.save(content, folder / name)
    return str(folder / name)


def holds(module, state):
    return all(torch.equal(*pair) for pair in zip(module.state_dict().values(), state.values(), strict=True))


LAYOUTS = {
    "plain": lambda state: state,
    "DataParallel": lambda state: under("module.", state),
    "compiled": lambda state: under("_orig_mod.", state),
    "nested": lambda state: {"epoch": 3, "run": {"net": under("module.model._orig_mod.", state)}},
    "Lightning": lambda state: {
        "state_dict": under("model.", state) | {"criterion.weight": torch.ones(7)},
        "hyper_parameters": AttributeDict(args=argparse.Namespace(lr=0.1), root=pathlib.Path("data")),
        "best": np.float64(0.9),
        "optimizer_states": [{"state": {0: {"step": torch.tensor(1)}}}],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("child_called_model", [False, True])
def test_every_layout_loads_whole_with_its_own_class_count(tmp_path, layout, child_called_model):
    state = LeNet5(7).state_dict()
    module = nn.Sequential(OrderedDict(model=LeNet5())) if child_called_model else LeNet5()
    assert holds(*load_members(module, [saved(tmp_path, LAYOUTS[layout](state))]), state)


def test_several_files_make_an_ensemble_whose_preprocessing_is_an_assumption(tmp_path):
    first, second = LeNet5(3).state_dict(), LeNet5(3).state_dict()
    save_file(second, tmp_path / "b.safetensors")
    options = ModelOptions(name="lenet5", weights=(saved(tmp_path, first), tmp_path / "b.safetensors"))
    model = open_classifier(options)
    assert holds(model.trained[0], first) and holds(model.trained[1], second)
    assert model.classes == ("0", "1", "2") and model.assumed
    assert not open_classifier(options.model_copy(update={"size": 28, "mean": (0,), "std": (1,)})).assumed


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {key: state[key] for key in state if key != "fc1.bias"}, "lacks tensors.*fc1.bias"),
        (lambda state: state | {"fc3.weight": torch.ones(2, 10)}, "no place for: fc3.weight"),
        (lambda state: under("backbone.", state) | {"head.weight": torch.ones(2, 10)}, "no place for: head.weight"),
        (lambda state: state | {"conv1.weight": torch.ones(6, 3, 5, 5)}, r"conv1.weight is \[6, 3, 5, 5\]"),
        (lambda state: state | {"fc2.bias": torch.full((10,), torch.nan)}, "NaN"),
        (lambda state: LeNet5(), "whole pickled model"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, spoil, message):
    with pytest.raises(InputError, match=message):
        open_classifier(ModelOptions(name="lenet5", weights=saved(tmp_path, spoil(LeNet5().state_dict()))))


def test_members_must_differ_in_weights_and_agree_in_classes(tmp_path):
    state = LeNet5().state_dict()
    for other, message in (
        (under("module.", state), "members 1 and 2 are identical"),
        (LeNet5(4).state_dict(), "counts differ"),
    ):
        files = saved(tmp_path, state, "a.pt"), saved(tmp_path, other, "b.pt")
        with pytest.raises(InputError, match=message):
            open_classifier(ModelOptions(name="lenet5", weights=files))


def test_one_of_several_networks_in_a_file_must_be_chosen(tmp_path):
    average = LeNet5().state_dict()
    file = saved(tmp_path, under("net.", LeNet5().state_dict()) | under("ema.", average))
    with pytest.raises(InputError, match=r"Choose one.*#net.*#ema"):
        load_members(LeNet5(), [file])
    assert holds(*load_members(LeNet5(), [f"{file}#ema"]), average)


def test_pickled_code_is_not_run(tmp_path):
    state = LeNet5().state_dict()
    file = saved(tmp_path, {"state_dict": state, "callback": Touches(tmp_path / "touched")})
    assert holds(*load_members(LeNet5(), [file]), state)
    assert not (tmp_path / "touched").exists()


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "cut.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=r"cut\.pt is damaged"):
        load_members(LeNet5(), [str(tmp_path / "cut.pt")])
