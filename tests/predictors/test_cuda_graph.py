"""What keeps a training step from being recorded. The recording itself is tested in test_cuda.py."""

import random

import numpy as np
import pytest
import timm
import torch
from torch import nn

from surefoot import add_dropout
from surefoot.models.unet import UNet
from surefoot.predictors.cuda_graph import host_changes


class Stateful(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.steps, self.seen = act, 0, []
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images):
        self.act(self)
        return images


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda self: self.mean.add_(1), []),  # a graph repeats this too
        (lambda self: setattr(self, "mean", self.mean + 1), [".mean"]),
        (lambda self: setattr(self, "steps", self.steps + 1), [".steps"]),
        (lambda self: self.seen.append(1), [".seen"]),
        (lambda self: random.random(), ["random"]),
        (lambda self: np.random.rand(), ["random"]),
    ],
)
def test_state_that_a_graph_would_freeze_is_noticed(act, expected):
    network = Stateful(act)
    with host_changes(network) as changes:
        network(torch.ones(1))
    assert changes == expected


@pytest.mark.parametrize("make", [lambda: UNet(width=2), lambda: timm.create_model("test_resnet")])
def test_usual_networks_keep_no_such_state(make):
    network = add_dropout(make()).train()
    with host_changes(network) as changes:
        network(torch.rand(2, 3, 32, 32)).sum().backward()
    assert changes == []


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_can_be_watched():
    network = nn.Sequential(torch.jit.script(nn.BatchNorm1d(2)))
    with host_changes(network) as changes:
        network(torch.rand(3, 2))
    assert changes == []
