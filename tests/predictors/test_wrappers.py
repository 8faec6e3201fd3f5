import copy
from functools import partial

import pytest
import torch
from synthetic import colour_net
from torch import nn

import surefoot

IMAGES = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_an_ensemble_is_the_mean_of_probabilities():
    members = [colour_net(seed) for seed in range(3)]
    probs = torch.stack([member(IMAGES).softmax(1) for member in members]).detach()
    prediction = surefoot.Ensemble(members)(IMAGES)
    torch.testing.assert_close(prediction.probs, probs.mean(0))
    torch.testing.assert_close((prediction.confidence, prediction.label), tuple(probs.mean(0).max(1)))
    entropy = torch.distributions.Categorical(probs.mean(0)).entropy()
    torch.testing.assert_close(prediction.entropy, entropy)
    expected = entropy - torch.distributions.Categorical(probs).entropy().mean(0)
    torch.testing.assert_close(prediction.mutual_information, expected)


def test_an_image_does_not_depend_on_its_batch_mates_and_the_model_is_unchanged():
    model = colour_net().train()
    before = copy.deepcopy(model.state_dict())
    sampler = surefoot.MCDropout(surefoot.add_dropout(model, p=0.3))
    together, alone = sampler(IMAGES), sampler(IMAGES[4:5])
    torch.testing.assert_close(together.probs[4:5], alone.probs)
    assert together.mutual_information.min() > 0
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before)


def test_the_seed_changes_the_masks():
    first, second = (surefoot.MCDropout(colour_net(dropout=0.3), seed=seed)(IMAGES).probs for seed in (0, 1))
    assert not torch.allclose(first, second)


def test_pixels_and_one_sigmoid_channel():
    members = [nn.Conv2d(3, 1, 1) for _ in range(2)]
    expected = sum(member(IMAGES).sigmoid() for member in members)[:, 0].detach() / 2
    torch.testing.assert_close(surefoot.Ensemble(members)(IMAGES).probs[:, 1], expected)


def test_identical_passes_are_refused():
    with pytest.raises(surefoot.InputError, match="certainty"):
        surefoot.MCDropout(colour_net())(IMAGES)
    with pytest.raises(surefoot.InputError, match="certainty"):
        surefoot.Ensemble([colour_net(), colour_net()])


@pytest.mark.parametrize(("classes", "last"), [(3, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_a_final_softmax_or_sigmoid_is_not_applied_twice(classes, last):
    members = [colour_net(seed, dropout=0.2, num_classes=classes) for seed in range(2)]
    ending = [nn.Sequential(member, last) for member in members]
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    close(surefoot.Ensemble(ending)(IMAGES).probs, surefoot.Ensemble(members)(IMAGES).probs)
    close(surefoot.MCDropout(ending[0])(IMAGES).probs, surefoot.MCDropout(members[0])(IMAGES).probs)
