import copy
import itertools
import logging
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torchvision import models, ops

from surefoot.core.errors import InputError
from surefoot.core.fast_paths import no_fast_paths
from surefoot.predictors.dropout import add_dropout
from surefoot.predictors.sampling import sampler as sampler_module
from surefoot.predictors.sampling.masks import DropoutMask
from surefoot.predictors.sampling.sampler import Optimisations, Sampler, count_dropouts

EVERYTHING = Optimisations(batched=True, folded=True, channels_last=True, replayed=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """A forward function, with the layers that it uses."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, images):
        return self.function(self, images)


def used(network):
    """With statistics like a trained network's, so that a wrong fold shows."""
    for name, buffer in network.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5) if "var" in name else buffer.normal_(0, 0.1)
    return network.eval()


def small_cnn(norm=nn.BatchNorm2d, inplace=False):
    layers = [nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.Dropout2d(0.25, inplace), nn.Conv2d(8, 8, 3), norm(8)]
    return used(nn.Sequential(*layers, nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)))


def lenet():
    features = [nn.Conv2d(3, 6, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.Tanh(), nn.MaxPool2d(2)]
    head = [nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    return add_dropout(nn.Sequential(*features, *head), 0.2, ["4", "7", "9"])


def transformer(model):
    model.heads.head.reset_parameters() if hasattr(model, "heads") else None
    return add_dropout(model)


def nested_outputs(net, images):
    maps = net.conv(images)
    left, right = functional.dropout2d(maps, 0.3, net.training).chunk(2, 1)
    return {"fixed": maps.view(len(maps), -1), "pair": (torch.cat([right, maps], 1), [left.permute(0, 2, 3, 1)])}


def sample(network, images, passes=6, seeds=None):
    return torch.cat(list(Sampler(network, passes)(images, seeds)))


class GivenMasks(TorchFunctionMode):
    """The plain loop's dropout, with the sampler's masks. It shares no other code with the sampler."""

    def __init__(self, seeds, index, passes):
        super().__init__()
        self.seeds, self.index, self.passes, self.sites = seeds, index, passes, itertools.count(1)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "dropout" not in function.__name__ or not (p := kwargs["p"] if "p" in kwargs else args[1]):
            return function(*args, **kwargs)
        values = args[0]
        shape = values.shape if function.__name__ == "dropout" else (*values.shape[:2], 1, 1)
        return (
            values
            * DropoutMask(self.seeds, next(self.sites), shape, p, self.passes).draw(range(self.passes))[self.index]
        )


@torch.no_grad()
def plain_loop(network, images, seeds, passes):
    outputs = []
    for index in range(passes):
        with GivenMasks(seeds, index, passes):
            outputs.append(network.eval()(images))
    return outputs


NETWORKS = {
    "lenet": lenet,
    "small": small_cnn,
    "in-place dropout": lambda: small_cnn(inplace=True),
    "frozen norm": lambda: small_cnn(ops.FrozenBatchNorm2d),
    "resnet": lambda: add_dropout(used(models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1]))),
    "mobilenet": lambda: add_dropout(used(models.mobilenet_v3_small(num_classes=5)), where="late-blocks"),
    "vit": lambda: transformer(models.VisionTransformer(32, 8, 2, 2, 16, 32)),
    "swin": lambda: transformer(models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], attention_dropout=0.1)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_passes_equal_the_plain_loop_under_the_same_masks(name):
    network, images, seeds = NETWORKS[name](), torch.randn(3, 3, 32, 32), torch.tensor([5, 60, 700])
    sampler = Sampler(network, 5)
    found, expected = torch.cat(list(sampler(images, seeds))), torch.stack(plain_loop(network, images, seeds, 5))
    assert sampler.optimisations == EVERYTHING
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()
    assert not torch.equal(found[1], found[2])


@pytest.mark.parametrize("name", NETWORKS)
def test_one_pass_is_the_network_in_eval_mode(name):
    network, images = NETWORKS[name]().train(), torch.randn(3, 3, 32, 32)
    sampler = Sampler(network)
    (found,), expected = sampler(images), network.eval()(images)
    assert sampler.optimisations == Optimisations(batched=True, folded=True, channels_last=True, replayed=False)
    assert (found - expected[None]).abs().max() < 1e-4 * expected.abs().max()


def test_nested_outputs_in_small_chunks(monkeypatch):
    monkeypatch.setattr(sampler_module, "_CPU_VALUES", 400)
    monkeypatch.setattr(sampler_module, "_YIELDED_VALUES", 4000)
    network, images, seeds = Net(nested_outputs, conv=nn.Conv2d(3, 4, 3)), torch.randn(5, 3, 7, 7), torch.arange(5)
    sampler = Sampler(network, 7)
    chunks, expected = list(sampler(images, seeds)), plain_loop(network, images, seeds, 7)
    assert len(chunks) > 2 and sampler.optimisations == replace(EVERYTHING, channels_last=False)  # `view` forbids it
    for part in (lambda raw: raw["fixed"], lambda raw: raw["pair"][0], lambda raw: raw["pair"][1][0]):
        torch.testing.assert_close(torch.cat([*map(part, chunks)]), torch.stack([*map(part, expected)]))


def attention(net, images):
    tokens = images.flatten(2).transpose(1, 2)
    return net.attention(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


def attention_only():
    return Net(attention, attention=nn.MultiheadAttention(3, 1, dropout=0.3, batch_first=True))


@pytest.mark.parametrize("build", [small_cnn, attention_only])
def test_mean_and_spread_equal_those_of_torchs_own_dropout(build):
    network, image = build(), torch.randn(1, 3, 6, 6)
    ours = sample(network, image.expand(400, -1, -1, -1), 10, torch.arange(400)).flatten(0, 1)
    for module in network.modules():
        module.training = isinstance(module, nn.Dropout2d | nn.MultiheadAttention)
    theirs = network(image.expand(4000, -1, -1, -1))
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 0.1 * theirs.std(0)).all()
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.1, atol=0)


@pytest.mark.parametrize(("p", "drops"), [(0.1, {2}), (0.25, {5}), (0.13, {2, 3})])
def test_masks_are_balanced_over_passes_and_independent_within_one(p, drops):
    masks = sample(nn.Dropout(p), torch.ones(8, 3, 30, 30), 20, torch.arange(8)).flatten(2)
    assert set((masks == 0).sum(0).unique().tolist()) == drops
    assert (masks.mean((1, 2)) - 1).abs().max() < 0.02
    assert (torch.corrcoef(masks[0]) - torch.eye(8)).abs().max() < 0.1


def test_a_result_depends_on_no_batch_mate_or_earlier_call():
    sampler, images = Sampler(small_cnn().train(), 6), torch.randn(5, 3, 9, 9)
    together = torch.cat(list(sampler(images)))
    assert torch.cat(list(sampler(torch.randn(2, 3, 14, 11)))).shape == (6, 2, 4)
    for again in (sampler, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        torch.testing.assert_close(torch.cat(list(again(images[[3, 1]]))), together[:, [3, 1]])


def test_batch_mates_do_not_matter_where_the_batch_is_the_second_axis():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2)
    network = Net(lambda net, images: net.layer(images.flatten(2).permute(2, 0, 1)).mean(0), layer=layer)
    images = torch.randn(4, 4, 2, 2)
    torch.testing.assert_close(sample(network, images)[:, 2:3], sample(network, images[2:3]))


def guarded(net, images):
    return functional.dropout(images, 0.5) if net.training else images


class Guarded(nn.Module):
    forward = guarded


def timm_attention():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(8, 4, embed_dim=8, depth=1, num_heads=2, attn_drop_rate=0.3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(lambda net, images: functional.dropout(images, 0.5, net.training)),
        lambda: Net(lambda net, images: net.drop(images[:, :, None]), drop=nn.Dropout3d(0.5)),
        Guarded,
        attention_only,
        timm_attention,
    ],
)
def test_dropout_that_is_no_layer_is_found(build):
    network, images = build().eval(), torch.randn(2, 3, 8, 8)
    assert count_dropouts(network, images)
    assert sample(network, images).std(0).mean() > 1e-4
    torch.testing.assert_close(sample(network, images, 1)[0], network(images))


def test_stochastic_depth_stays_off():
    network = nn.Sequential(ops.StochasticDepth(0.5, "row"), nn.Dropout(0.5)).train()
    torch.testing.assert_close(sample(network, torch.ones(4, 1, 2, 2)).mean(0), torch.ones(4, 1, 2, 2))


def outside_torch(net, images):
    return torch.from_numpy(images.numpy().sum((2, 3)))


@pytest.mark.parametrize("network", [nn.Conv2d(3, 2, 1), nn.Dropout(0.0), Net(outside_torch, unused=nn.Dropout())])
def test_identical_passes_are_refused(network):
    images = torch.randn(3, 3, 4, 4)
    assert not count_dropouts(network, images)
    with pytest.raises(InputError, match="certainty"):
        sample(network, images)
    torch.testing.assert_close(sample(network, images, 1)[0], network(images))


@pytest.mark.parametrize("channels", [3, 5])
def test_the_users_model_is_unchanged_also_by_a_call_that_raises(channels):
    network, images = small_cnn().train(), torch.randn(4, channels, 8, 8)
    before = copy.deepcopy(network.state_dict())
    if channels == 3:
        sample(network, images)
    else:
        with pytest.raises(RuntimeError):
            sample(network, images)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert all(module.training for module in network.modules())
    assert not torch.is_inference_mode_enabled()


def written_into(values):
    result = torch.zeros(values.shape)
    result[:, :2] = values[:, :2]
    return result


@pytest.mark.parametrize(
    "ending",
    [
        lambda values: values if values[0, 0] > 0 else -values,
        lambda values: values + (values.tolist()[0][0] > 1e3),
        lambda values: values + bool(values.numpy()[0, 0] > 1e3),
        lambda values: values + values[values > 1e3].sum(),
        written_into,
    ],
)
def test_a_network_that_cannot_be_replayed_still_works(ending):
    def forward(net, images):
        return torch.cat([ending(row[None]) for row in functional.dropout(images.flatten(1), 0.5, net.training)])

    sampler, seeds = Sampler(Net(forward), 6), torch.arange(3)
    for images in (torch.rand(3, 1, 2, 2), 1e4 * torch.rand(3, 1, 2, 2)):  # the second takes branches not seen before
        expected = torch.stack(plain_loop(Net(forward), images, seeds, 6))
        torch.testing.assert_close(torch.cat(list(sampler(images, seeds))), expected)


def test_a_norm_that_only_one_branch_uses_is_not_applied_to_the_other():
    def forward(net, images):
        return net.norm(net.conv(images)) if images.shape[-1] > 4 else net.conv(images)

    network = used(Net(forward, conv=nn.Conv2d(3, 4, 1), norm=nn.BatchNorm2d(4)))
    sampler = Sampler(network)
    for images in (torch.randn(2, 3, 6, 6), torch.randn(2, 3, 3, 3)):
        torch.testing.assert_close(next(sampler(images))[0], network(images))


def test_the_prefix_runs_once():
    network, calls = small_cnn().append(CheckedInTraining()), []
    network[0].register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    sampler, images = Sampler(network, 20), torch.randn(4, 3, 8, 8)
    list(sampler(images))
    calls.clear()
    assert len(torch.cat(list(sampler(images)))) == 20
    assert calls == [4]


class CheckedInTraining(nn.Module):
    """As DETR's encoder layers are. In train mode, the check would branch on a value that dropout has touched."""

    def forward(self, values):
        values = functional.dropout(values, 0.1, self.training)
        return values.nan_to_num() if self.training and not values.isfinite().all() else values


@pytest.mark.parametrize(("size", "options"), [((7, 7), {}), ((14, 11), {"bias": False}), ((8, 8), {"stride": 2})])
def test_wide_convolutions_after_dropout_are_exact_to_rounding(size, options):
    network = nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(128, 130, 3, padding=1, **options))
    images, seeds = torch.randn(3, 128, *size), torch.arange(3)
    expected = torch.stack(plain_loop(network, images, seeds, 6))
    torch.testing.assert_close(sample(network, images, 6, seeds), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["lenet", "resnet", "swin"])
def test_the_size_of_the_cache_changes_no_result(name, monkeypatch):
    network, images = NETWORKS[name](), torch.randn(2, 3, 32, 32)
    expected = sample(network, images, 12)
    monkeypatch.setattr(sampler_module, "_CPU_VALUES", 2_000 if name == "lenet" else 20_000)
    assert (sample(network, images, 12) - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_single_pass_is_an_ordinary_call_also_while_it_is_set_up():
    network, modes = small_cnn(), []
    network[2].register_forward_hook(lambda *_: modes.append(_get_current_dispatch_mode()))
    sampler = Sampler(network)
    list(sampler(torch.randn(2, 3, 8, 8)))
    assert sampler.optimisations.folded and set(modes) == {None}


@pytest.mark.parametrize("name", ["lenet", "in-place dropout", "vit"])
def test_the_switch_gives_the_plain_reference_with_the_same_masks(name, monkeypatch):
    network, images = NETWORKS[name](), torch.randn(3, 3, 32, 32)
    sampler = Sampler(network, 5)
    fast = torch.cat(list(sampler(images)))
    with no_fast_paths():
        torch.testing.assert_close(torch.cat(list(sampler(images))), fast, rtol=0, atol=1e-5)
        assert sampler.optimisations == Optimisations(batched=True)
        with torch.inference_mode():
            assert sample(network, images, 1)[0].equal(network.eval()(images))
    monkeypatch.setenv("SUREFOOT_NO_FAST_PATHS", "replay, folding")
    torch.testing.assert_close(torch.cat(list(sampler(images))), fast, rtol=0, atol=1e-5)
    assert sampler.optimisations == Optimisations(batched=True, channels_last=True)
    monkeypatch.setenv("SUREFOOT_NO_FAST_PATHS", "1")
    sampler.set_up(images)
    assert sampler.optimisations == Optimisations(batched=True)
    monkeypatch.setenv("SUREFOOT_NO_FAST_PATHS", "fodling")
    with pytest.raises(InputError, match="folding"):
        sampler.set_up(images)


def read_twice(net, images):
    maps = net.conv(images)
    return net.norm(maps) + maps


def read_back(net, images):
    values = functional.dropout(net.conv(images), 0.5, net.training)
    return values + bool(values.max() > 1e3)


@pytest.mark.parametrize(
    ("forward", "passes", "logged"),
    [
        (lambda net, x: net.norm(net.conv(x)), 1, ""),
        (lambda net, x: net.norm(net.conv(x).add_(1)), 1, ""),
        (read_twice, 1, "'folding', because it changes the network's output"),
        (lambda net, x: net.norm(net.conv(x)).view(len(x), -1), 1, "'channels-last', because it raised RuntimeError"),
        (lambda net, x: net.norm(net.conv(x)) if len(x) < 3 else net.norm(x), 1, "did not run together"),
        (read_back, 3, "shows values to Python"),
    ],
)
def test_each_fallback_is_logged_once_with_its_reason(forward, passes, logged, caplog):
    network, images = used(Net(forward, conv=nn.Conv2d(3, 3, 3), norm=nn.BatchNorm2d(3))), torch.randn(3, 3, 6, 6)
    sampler, seeds = Sampler(network, passes), torch.arange(3)
    with caplog.at_level(logging.INFO, "surefoot"):
        for _ in range(2):
            found = torch.cat(list(sampler(images, seeds)))
    torch.testing.assert_close(found, torch.stack(plain_loop(network, images, seeds, passes)))
    assert [(record.name, logged in record.message) for record in caplog.records] == [("surefoot", True)] * bool(logged)


def test_a_network_that_mixes_its_images_gets_one_at_a_time(caplog):
    network, images = Net(lambda net, images: images - images.mean()), torch.randn(3, 1, 2, 2)
    with caplog.at_level(logging.INFO, "surefoot"):
        torch.testing.assert_close(sample(network, images, 1)[0], images - images.mean((1, 2, 3), keepdim=True))
    assert "'batching'" in caplog.text


def test_timms_batchnorm_with_an_activation_is_folded():
    from timm.layers import BatchNormAct2d

    network, images = used(nn.Sequential(nn.Conv2d(3, 4, 3), BatchNormAct2d(4))), torch.randn(2, 3, 6, 6)
    sampler = Sampler(network)
    sampler.set_up(images)
    with torch.profiler.profile() as profile:
        (found,) = sampler(images)
    torch.testing.assert_close(found[0], network(images))
    assert not any("batch_norm" in event.name for event in profile.events())
