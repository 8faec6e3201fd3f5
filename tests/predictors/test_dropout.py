import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision import models

from surefoot.core.errors import InputError
from surefoot.predictors.dropout import add_dropout, dropout_sites


def lenet():
    layers = OrderedDict(conv1=nn.Conv2d(1, 6, 5, padding=2), tanh1=nn.Tanh(), pool1=nn.MaxPool2d(2))
    layers |= dict(conv2=nn.Conv2d(6, 16, 5), tanh2=nn.Tanh(), pool2=nn.MaxPool2d(2))  # noqa: C408
    layers |= dict(conv3=nn.Conv2d(16, 120, 5), tanh3=nn.Tanh(), flatten=nn.Flatten())  # noqa: C408
    return nn.Sequential(layers | {"fc1": nn.Linear(120, 84), "tanh4": nn.Tanh(), "fc2": nn.Linear(84, 10)})


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.up1 = (
            nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())
            for inputs in (1, 4, 8)
        )
        self.out = nn.Conv2d(4, 2, 1)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.fc1, self.fc2 = (
            nn.Conv2d(1, 2, 3),
            nn.Conv2d(2, 2, 3),
            nn.Linear(8, 4),
            nn.Linear(4, 2),
        )


def timm_model(name, **options):
    import timm

    return timm.create_model(name, **options)


def hugging_face_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[2, 2], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("build", "count", "last"),
    [
        (models.resnet18, 8, "layer4.1"),
        (lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1]), 4, "layer4"),
        (models.mobilenet_v2, 17, "features.17"),
        (models.efficientnet_b0, 16, "features.7.0"),
        (lambda: models.VisionTransformer(32, 8, 3, 2, 8, 16), 3, "encoder.layers.encoder_layer_2"),
        (models.vgg11, 9, "classifier.4"),
        (lambda: timm_model("vit_tiny_patch16_224", depth=3), 3, "blocks.2"),
        (lambda: timm_model("swin_tiny_patch4_window7_224"), 12, "layers.3.blocks.1"),
        (lambda: timm_model("convnext_atto"), 12, "stages.3.blocks.1"),
        (hugging_face_resnet, 4, "resnet.encoder.stages.1.layers.1"),
        (UNet, 3, "up1"),
        (lenet, 3, "tanh4"),
        (Functional, 2, "fc1"),
    ],
)
def test_blocks_are_found(build, count, last):
    model = build()
    sites = dropout_sites(model)
    assert (len(sites), sites[-1]) == (count, last)
    assert dropout_sites(model, "late-blocks") == sites[-2:]


def test_activations_and_names():
    assert dropout_sites(lenet(), "activations") == ["tanh1", "tanh2", "tanh3", "tanh4"]
    assert dropout_sites(lenet(), ["fc1", "tanh[23]"]) == ["tanh2", "tanh3", "fc1"]


def test_logits_are_never_dropped():
    assert dropout_sites(lenet(), "fc*") == ["fc1"]
    assert dropout_sites(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU()), "activations") == ["1"]
    with pytest.raises(InputError, match="outputs"):
        add_dropout(lenet(), where="fc2")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lenet(), {"where": "tahn2"}, "Did you mean 'tanh2'"),
        (lenet(), {"where": "late_blocks"}, "Did you mean 'late-blocks'"),
        (lenet(), {"p": 1.0}, "below 1"),
        (lenet(), {"p": float("nan")}, "below 1"),
        (nn.Linear(2, 2), {}, "no place"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(InputError, match=message):
        add_dropout(model, **options)


def zeros_after(network, site, images):
    seen = []
    network.get_submodule(site).register_forward_hook(lambda module, inputs, output: seen.append(output == 0))
    network.train()(images)
    return seen[0]


def test_feature_maps_lose_channels_and_tokens_lose_units():
    torch.manual_seed(0)
    maps = zeros_after(add_dropout(lenet(), 0.5), "tanh2", torch.rand(8, 1, 28, 28)).flatten(2)
    assert torch.equal(maps.any(2), maps.all(2))
    assert 0.3 < maps.float().mean() < 0.7

    swin = models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], stochastic_depth_prob=0)
    tokens = zeros_after(add_dropout(swin, 0.5), "features.1.0", torch.rand(2, 3, 32, 32))  # (N, 8, 8, 8), by token
    assert not tokens.flatten(2).all(2).any()
    assert 0.4 < tokens.float().mean() < 0.6


def test_the_copy_is_an_ordinary_module_and_the_original_is_unchanged():
    model, images = lenet(), torch.rand(4, 1, 28, 28)
    network = add_dropout(model, 0.3)
    assert list(network.state_dict()) == list(model.state_dict())
    assert torch.equal(model(images), model(images))
    for clone in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert torch.equal(clone.eval()(images), model(images))
        assert not torch.equal(clone.train()(images), clone(images))
        clone(images).sum().backward()
        assert clone.conv1.weight.grad.any()
    assert model.conv1.weight.grad is None
