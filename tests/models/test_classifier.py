import pickle

import pytest
import torch
from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.models.lenet import LeNet5
from surefoot.models.options import ModelOptions
from surefoot.tasks.classification.opening import open_classifier

IMAGES = torch.rand(3, 1, 28, 28, generator=torch.Generator().manual_seed(0))
STATED = ModelOptions(mean=0.5, std=0.25)


class Ending(nn.Module):
    def __init__(self, width, end):
        super().__init__()
        self.body, self.end = nn.Sequential(nn.Flatten(), nn.Linear(784, width)), end

    def forward(self, images):
        return self.end(self.body(images))


@pytest.mark.parametrize(
    ("width", "end"),
    [
        (4, lambda z: z),
        (4, lambda z: (z, z.sum())),
        (4, lambda z: {"features": -z, "logits": z}),
        (4, lambda z: z[:, :, None, None]),
        (4, lambda z: z.softmax(1)),
        (1, lambda z: z[:, 0]),
        (1, lambda z: z.sigmoid()),
    ],
)
def test_any_ending_gives_the_models_own_probabilities_also_when_traced(width, end):
    module = Ending(width, end)
    model = open_classifier(STATED, module)
    logits = module.body((IMAGES - 0.5) / 0.25)
    expected = logits.softmax(1) if width > 1 else torch.cat([(-logits).sigmoid(), logits.sigmoid()], 1)
    wrapped = model.wrap(model.trained[0])
    for network in (wrapped, torch.export.export(wrapped, (IMAGES,)).module()):
        torch.testing.assert_close(network(IMAGES).softmax(1), expected)
    assert len(model.classes) == expected.shape[1]
    assert module.training and not wrapped.training and wrapped.bare is model.trained[0] is not module


def test_a_wrapped_network_pickles_and_exports():
    model = open_classifier(STATED, LeNet5())
    wrapped = model.wrap(model.trained[0])
    for copy in (pickle.loads(pickle.dumps(wrapped)), torch.export.export(wrapped, (IMAGES,)).module()):
        torch.testing.assert_close(copy(IMAGES), wrapped(IMAGES))


def test_lenet_is_the_textbook_function_of_its_children_in_order():
    network = LeNet5()
    layers = dict(network.named_children()) | {"conv3": nn.Conv2d(16, 120, 5)}
    layers["conv3"].load_state_dict(network.conv3.state_dict())
    torch.testing.assert_close(network(IMAGES), nn.Sequential(*layers.values())(IMAGES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--mean 0 --std 1"),
        ({"mean": 0, "std": 1, "size": 64}, "fails on images of 1 channel.*64×64"),
        ({"mean": (0, 0), "std": 1, "channels": 1}, "one for each channel"),
        ({"mean": 128, "std": 64}, "Divide both by 255"),
        ({"mean": 0, "std": 1, "classes": ("a", "b")}, "has 10 classes"),
        ({"mean": 0, "std": 1, "size": 28, "resize": 20}, "at most 20"),
    ],
)
def test_what_is_missing_or_wrong_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        open_classifier(ModelOptions(**options), LeNet5())


@pytest.mark.parametrize(
    ("name", "message"),
    [("lenet5", "without trained weights"), ("best.pt", "--weights best.pt"), ("absent.py:make", "no such file")],
)
def test_a_name_that_gives_no_trained_model_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        open_classifier(ModelOptions(name=name))


def test_stated_settings_come_before_the_datasets_and_those_before_the_models():
    options, from_data = ModelOptions(name="lenet5", std=2, size=28, resize=32), Preprocess(mean=(0.3,), std=(0.1,))
    model = open_classifier(options, train_classes=("a", "b"), data_preprocess=from_data)
    assert model.preprocess == Preprocess(resize=32, crop=(28, 28), channels=1, mean=(0.3,), std=(2,))


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_fresh_network_follows_the_seed_and_keeps_only_a_pretrained_backbone(pretrained):
    module = LeNet5()
    model = open_classifier(STATED.model_copy(update={"pretrained": pretrained}), module, train_classes=tuple("abc"))
    fresh, networks = pickle.loads(pickle.dumps(model.fresh)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        networks.append(fresh())
    first, again, other = (model.wrap(network)(IMAGES) for network in networks)
    assert first.shape == (3, 3) and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(networks[0].conv1.weight, module.conv1.weight) == pretrained
    assert model.trained == () and model.classes == ("a", "b", "c")


def test_a_factory_takes_arguments_and_its_code_is_part_of_its_digest(tmp_path):
    file, digests = tmp_path / "net.py", []
    for activation in ("ReLU", "ReLU", "Tanh"):
        layers = f"nn.Flatten(), nn.{activation}(), nn.Linear(784, width)"
        file.write_text(f"from torch import nn\ndef make(width):\n    return nn.Sequential({layers})\n")
        model = open_classifier(ModelOptions(name=f"{file}:make", arguments={"width": 5}, mean=0, std=1))
        digests.append(model.source_digest)
    assert len(model.classes) == 5 and model.preprocess.channels == 1
    assert digests[0] == digests[1] != digests[2]
    with pytest.raises(InputError, match=r"Cannot open.*width"):
        open_classifier(ModelOptions(name=f"{file}:make"))


@pytest.mark.parametrize("side", [28, 29])
def test_lenet_pools_at_inference_as_torch_does(side):
    maps = torch.randn(2, 6, side, side)
    with torch.inference_mode():
        assert torch.equal(LeNet5().pool1(maps), torch.nn.functional.max_pool2d(maps, 2))
