import pytest
import torch
from torch import nn

from surefoot.models.features import head_weights
from surefoot.models.options import ModelOptions
from surefoot.predictors.network import Network, Placement
from surefoot.predictors.sampling.sampler import Sampler
from surefoot.tasks.classification.opening import open_classifier


class Bare(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1))


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options)


def pooled_last():
    return nn.Sequential(nn.Conv2d(3, 7, 3), nn.ReLU(), nn.Conv2d(7, 5, 1), nn.AdaptiveAvgPool2d(1))


def sigmoid():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 6), nn.ReLU(), nn.Linear(6, 1), nn.Sigmoid())


@pytest.mark.parametrize(
    ("build", "where"),
    [
        (lambda: from_timm("test_convnext"), "stages.3"),
        (lambda: from_timm("test_vit", img_size=32, depth=1), "blocks.0"),
        (pooled_last, "1"),
        (sigmoid, "2"),
        (lambda: Bare(768, 5), None),
    ],
)
def test_the_head_turns_each_passs_features_into_its_logits(build, where):
    torch.manual_seed(0)
    module = build().eval()
    side = 32 if hasattr(module, "pretrained_cfg") else 16
    model = open_classifier(ModelOptions(mean=0, std=1, size=side), module)
    network = Network(model, model.trained[0], where and Placement((where,), 0.3))
    passes = list(Sampler(network.runnable(), 3 if where else 1)(torch.rand(2, 3, side, side)))
    logits, features = (torch.cat([each[name] for each in passes]) for name in ("logits", "features"))
    torch.testing.assert_close(nn.functional.linear(features, *head_weights(network.last_layer)), logits)
    assert len(features.unique(dim=0)) == len(logits)
