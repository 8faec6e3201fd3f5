"""The last-layer Laplace approximation against an explicit Hessian and laplace-torch, and through the verbs."""

import math

import pytest
import torch
from pixel_toys import Threshold, write_set
from synthetic import colour_net, write_folders
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from surefoot import Guard, InputError
from surefoot.predictors.methods import laplace
from surefoot.predictors.methods.laplace import curvature_sums, fit_posterior, logit_variances

QUIET = {"mean": 0, "std": 1, "shifts": "none", "progress": False, "methods": "laplace"}
AS_IT_IS = {"guard.method": "laplace"}


def hessian(layer, features):
    """Of the summed cross-entropy, by autograd, over the rows of [weight, bias]."""
    padded = functional.pad(features, (0, 1), value=1).double()
    weights = torch.column_stack([layer.weight.flatten(1), layer.bias]).detach().double()

    def loss(flat):
        outputs = padded @ flat.view_as(weights).T
        return (functional.softplus(outputs) if len(weights) == 1 else outputs.logsumexp(1)).sum()

    return torch.autograd.functional.hessian(loss, weights.flatten())


def variances_under(precision, features, classes):
    padded = functional.pad(features, (0, 1), value=1).double()
    covariance = precision.inverse().view(classes, padded.shape[1], classes, padded.shape[1])
    return torch.einsum("ni,cicj,nj->nc", padded, covariance, padded).float()


def probit_by_hessian(layer, fitted_on, features, prior):
    """With the Hessian's diagonal."""
    variances = variances_under((hessian(layer, fitted_on).diag() + prior).diag(), features, len(layer.weight))
    outputs = functional.linear(features, layer.weight.flatten(1), layer.bias)
    return (outputs / (1 + math.pi / 8 * variances).sqrt()).softmax(1).detach()


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("structure", ["diagonal", "kronecker"])
@torch.no_grad()
def test_variances_and_prior_equal_those_of_an_explicit_hessian(structure, classes):
    torch.manual_seed(0)
    layer, features, new = nn.Linear(6, classes), torch.randn(50, 6) * torch.arange(1.0, 7), torch.randn(7, 6)
    if structure == "kronecker":
        # That form is exact if all images have the same probabilities, and their features have a mean of 0.
        layer.weight[:, 1:], features[:, 0] = 0, 0
        features -= features.mean(0)
    exact = hessian(layer, features)
    exact = exact.diag().diag() if structure == "diagonal" else exact
    posterior, prior = fit_posterior(curvature_sums(features, layer(features), structure), layer)
    identity, norm = torch.eye(len(exact)), sum(each.square().sum() for each in layer.parameters())
    expected = variances_under(exact + prior * identity, new, classes)
    torch.testing.assert_close(logit_variances(new, posterior), expected, rtol=1e-3, atol=0)

    def evidence(prior):
        return len(exact) * math.log(prior) - prior * norm - (exact + prior * identity).logdet()

    assert evidence(prior) > max(evidence(prior * 1.02), evidence(prior / 1.02))


@pytest.mark.parametrize(("structure", "theirs"), [("kronecker", "kron"), ("diagonal", "diag")])
def test_an_audit_with_training_images_equals_laplace_torch(structure, theirs):
    peer = pytest.importorskip("laplace")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    net[3].weight.data *= 4
    train, test = (TensorDataset(torch.rand(count, 3, 2, 2), torch.arange(count) % 3) for count in (60, 12))
    guard = surefoot.audit(net, test, train=train, settings=AS_IT_IS | {"laplace.structure": structure}, **QUIET).guard
    prior, images = guard.pipeline.predictors[0].settings["prior_precision"], torch.rand(9, 3, 2, 2)
    fitted = peer.Laplace(net, "classification", "last_layer", theirs, prior_precision=prior)
    fitted.fit(DataLoader(train, 16))
    torch.testing.assert_close(guard(images).probs, fitted(images, link_approx="probit"), atol=1e-4, rtol=0)
    evidence = [float(fitted.log_marginal_likelihood(torch.tensor([prior * each]))) for each in (1, 0.9, 1.1)]
    assert evidence[0] == max(evidence)


def test_without_training_images_no_image_is_judged_by_a_fit_that_saw_it(tmp_path, monkeypatch):
    rows, fit = [], laplace.fit_posterior
    monkeypatch.setattr(laplace, "fit_posterior", lambda sums, *rest: rows.append(sums["rows"]) or fit(sums, *rest))
    net, photos = nn.Sequential(colour_net(), nn.Softmax(1)), write_folders(tmp_path / "photos", 10)
    results = surefoot.audit(net, photos, out=tmp_path / "run", **QUIET)
    assert rows[-1] == 30 and sum(rows[:-1]) == 4 * 30 and max(rows[:-1]) < 30
    guard, images = Guard.load(tmp_path / "run", model=net), torch.rand(4, 3, 1, 1).repeat(1, 1, 12, 12)
    torch.testing.assert_close(guard(images).probs, results.guard(images).probs)
    pytest.importorskip("onnxscript")
    assert "agrees with the guard" in guard.export(tmp_path / "guard.onnx", check=photos)


def test_a_segmenters_pixels_equal_the_explicit_formula_and_export(tmp_path):
    net, pairs = Threshold(sharpness=5.0), write_set(tmp_path / "train", [(4, 4)] * 2, seed=9)
    write_set(tmp_path / "test")
    settings = AS_IT_IS | {"laplace": {"structure": "diagonal", "prior_precision": 0.5}}
    surefoot.audit(net, tmp_path / "test", train=tmp_path / "train", settings=settings, out=tmp_path / "run", **QUIET)
    guard, images = Guard.load(tmp_path / "run", model=net), torch.rand(2, 1, 16, 24)
    pixels = torch.cat([image.view(-1, 1) for image, _ in pairs])
    expected = probit_by_hessian(net.conv, pixels, images.view(-1, 1), 0.5).amax(1).view(2, 16, 24)
    torch.testing.assert_close(guard(images).confidence, expected, atol=1e-4, rtol=0)
    assert (net(images).softmax(1).amax(1) - expected).abs().max() > 0.01
    pytest.importorskip("onnxscript")
    assert "agrees with the guard" in guard.export(tmp_path / "guard.onnx")


def test_scores_that_do_not_come_straight_from_the_last_layer_are_refused(tmp_path):
    write_set(tmp_path / "set")
    for_vectors, for_maps = nn.BatchNorm1d(3), nn.BatchNorm2d(3)
    for norm in (for_vectors, for_maps):
        norm.running_var.fill_(4)
    cases = [
        (nn.Sequential(colour_net(), for_vectors), write_folders(tmp_path / "photos", 4)),
        (nn.Sequential(Threshold(), for_maps), tmp_path / "set"),
        (nn.Sequential(nn.Conv2d(1, 3, 3, padding=1)), tmp_path / "set"),
    ]
    for net, data in cases:
        with pytest.raises(InputError, match="laplace cannot be used: the model's class scores do not come straight"):
            surefoot.audit(net, data, **QUIET)


def test_a_layer_that_begins_as_the_identity_is_noticed_after_training(tmp_path):
    write_folders(tmp_path / "train", 8)
    layers = "nn.Flatten(), nn.Linear(432, 3), nn.BatchNorm1d(3)"
    (tmp_path / "net.py").write_text(f"from torch import nn\ndef build():\n    return nn.Sequential({layers})\n")
    study = 'model.name = "net.py:build"\ndata = { train = "train", test = 0.25, validation = 0.25 }'
    (tmp_path / "study.toml").write_text(study)
    settings = {"methods": "laplace", "shifts": "none", "training": {"epochs": 2, "learning_rate": 0.1}}
    with pytest.raises(InputError, match="class scores do not come straight"):
        surefoot.study(tmp_path / "study.toml", out=tmp_path / "run", settings=settings, progress=False)
