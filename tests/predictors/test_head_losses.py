"""The heads' mathematics, and their place beside a network."""

import json
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Dirichlet, kl_divergence

from surefoot.core.estimator import Inapplicable
from surefoot.core.images import Preprocess
from surefoot.core.model import Model
from surefoot.models.logits import Classifier, ScoreFormat
from surefoot.predictors.head import Head, head_site
from surefoot.predictors.methods.evidential import DATA_TERMS, kl_to_uniform
from surefoot.predictors.registry import STORED
from surefoot.tasks.segmentation.models.segmenter import Presentation, Segmenter

HEADS = {name: kind for name, kind in STORED.items() if issubclass(kind, Head)}
PLAIN = Preprocess(mean=(0.0,), std=(1.0,))
EVERY_LOSS = [("learned-confidence", {}), *(("evidential", {"loss": loss}) for loss in DATA_TERMS)]


def make(name, site=("", 1), **options):
    return HEADS[name](HEADS[name].Settings(**options), *site)


def model_of(wrapper, scores, **more):
    return Model("net", (), None, partial(wrapper, preprocess=PLAIN, scores=scores, **more), PLAIN, "", ())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_known_answers_without_evidence():
    answer, labels = make("evidential").answer(torch.zeros(1, 3), torch.tensor([-100.0])), torch.tensor([0])
    found = {name: term(answer["logits"], labels).item() for name, term in DATA_TERMS.items()}
    assert found == pytest.approx({"digamma": 1.5, "log": 1.098612, "squared": 2 / 3 + 1 / 6})
    assert (-answer["score"]).sigmoid().item() == 1  # the vacuity


def test_the_true_class_is_reset_before_the_annealed_kl():
    log_alpha, labels = torch.tensor([[2.0, 9.0, 1.0]]).log(), torch.tensor([1])
    losses = [make("evidential", kl=2, anneal=0.5).loss(log_alpha, None, labels, done) for done in (0, 0.25, 0.5, 1)]
    assert [(loss - losses[0]).item() for loss in losses] == pytest.approx([0, 0.265279 / 2, *[0.265279] * 2], abs=2e-6)


@pytest.mark.parametrize("classes", [2, 100])
def test_single_precision_agrees_with_the_formulas_in_double(classes):
    logits, labels = torch.randn(200, classes) * torch.linspace(0, 5, 200)[:, None], torch.randint(classes, (200,))
    logits = (logits - logits.mean(1, keepdim=True)).requires_grad_()
    answer = make("evidential").answer(logits, torch.zeros(200))
    alpha = logits.double().exp() + 1
    total, truth = alpha.sum(1), torch.eye(classes)[labels]
    probs, right = alpha / total[:, None], (alpha * truth).sum(1)
    kl = kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones_like(alpha)))
    pairs = [
        (answer["logits"].softmax(1), probs),
        ((-answer["score"]).sigmoid(), classes / total),
        (
            DATA_TERMS["squared"](answer["logits"], labels),
            ((truth - probs) ** 2 + probs * (1 - probs) / (total[:, None] + 1)).sum(1),
        ),
        (DATA_TERMS["log"](answer["logits"], labels), total.log() - right.log()),
        (DATA_TERMS["digamma"](answer["logits"], labels), total.digamma() - right.digamma()),
    ]
    for found, expected in pairs:
        assert torch.allclose(found.double(), expected, atol=1e-5)
    found = kl_to_uniform(answer["logits"])
    assert torch.allclose(found.double(), kl, rtol=1e-4, atol=1e-3)
    (ours,), (theirs,) = (torch.autograd.grad(each.sum(), logits) for each in (found, kl))
    assert torch.allclose(ours, theirs - theirs.mean(1, keepdim=True), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "options"), EVERY_LOSS)
def test_extreme_logits_give_finite_losses_and_gradients(name, options):
    logits = torch.cartesian_prod(*[torch.tensor([-100.0, 100.0])] * 4).requires_grad_()
    head = make(name, **options)
    loss = head.loss(**head.answer(logits[:, :3], logits[:, 3]), labels=torch.zeros(16, dtype=torch.long), done=1)
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


@pytest.mark.parametrize(("name", "options"), EVERY_LOSS)
def test_void_pixels_teach_nothing(name, options):
    values, head = torch.randn(2, 4, 5, 5, requires_grad=True), make(name, **options)
    labels = torch.randint(-1, 3, (2, 5, 5))
    answer = head.answer(values[:, :3], values[:, 3])
    assert head.loss(**answer, labels=torch.full_like(labels, -1), done=1) == 0
    head.loss(**answer, labels=labels, done=1).backward()
    assert torch.equal(values.grad.abs().sum(1) > 0, labels >= 0)


def test_half_of_the_answers_get_a_hint_and_its_price_follows_the_budget():
    head, count = make("learned-confidence"), 100_000
    logits, labels = torch.tensor([[0.2, 0.8]]).log().expand(count, 2), torch.zeros(count, dtype=torch.long)
    expected = -(math.log(0.2) + math.log(0.5 * 0.2 + 0.5)) / 2 - 0.1 * math.log(0.5)
    assert head.loss(logits, torch.zeros(count), labels, 0).item() == pytest.approx(expected, abs=0.005)
    assert head.price.item() == pytest.approx(0.101)  # -log 0.5 is over budget
    head.loss(logits, torch.full((count,), 5.0), labels, 0)
    assert head.eval().loss(logits, torch.zeros(count), labels, 1).item() == pytest.approx(-math.log(0.2))
    assert head.price.item() == pytest.approx(0.1)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_rebuilt_from_json_and_its_state(name):
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    model, images = model_of(Classifier, ScoreFormat("logits", 3, True)), torch.rand(5, 1, 2, 2)
    head = make(name, head_site(model, net, images))
    head.weight.data.normal_()
    again = HEADS[name].from_description(json.loads(json.dumps(head.description)))
    again.load_state_dict(head.state_dict())
    torch.testing.assert_close(again.wrap(model, net)(images), head.wrap(model, net)(images))


@pytest.mark.parametrize(
    ("ending", "scores"),
    [
        ([nn.AdaptiveAvgPool2d(1)], ScoreFormat("logits", 3, False)),
        ([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1)], ScoreFormat("softmax", 3, True)),
        ([nn.AdaptiveAvgPool2d(1), nn.Flatten(0), nn.Sigmoid()], ScoreFormat("sigmoid", 1, False)),
    ],
)
def test_a_classifier_keeps_its_logits_however_it_ends(ending, scores):
    net, model, images = (
        nn.Sequential(nn.Conv2d(1, scores.width, 1), *ending),
        model_of(Classifier, scores),
        torch.rand(5, 1, 4, 4),
    )
    head = make("learned-confidence", head_site(model, net, images))
    head.weight.data.fill_(1)
    expected = {"logits": model.wrap(net)(images), "score": images.mean((1, 2, 3)) + head.bias}
    torch.testing.assert_close(head.wrap(model, net)(images), expected)


class Cropping(nn.Conv2d):
    def __call__(self, images):
        return super().__call__(nn.functional.pad(images, (0, 3, 0, 2)))[..., :-2, :-3]


@pytest.mark.parametrize(
    ("net", "shown", "size"),
    [
        (nn.Conv2d(1, 2, 1), Presentation(1, tile=(8, 8)), (13, 19)),
        (nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(1, 2, 1)), Presentation(1, multiple=4), (13, 19)),
        (nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(1, 2, 1)), Presentation(1), (12, 20)),
        (
            nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(1, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
            Presentation(1),
            (12, 20),
        ),
        (Cropping(1, 2, 1), Presentation(1), (13, 19)),
        (nn.Conv2d(1, 2, 1), Presentation(1, "xz", slice_size=(6, 6)), (5, 7, 9)),
        (nn.Conv3d(1, 2, 1), Presentation(1, "xyz", tile=(4, 4, 4)), (5, 7, 9)),
    ],
)
def test_a_segmenters_confidence_lines_up_with_its_logits(net, shown, size):
    """A head with the first class's weights must give that class's map."""
    model, images = model_of(Segmenter, ScoreFormat("logits", 2, True), presentation=shown), torch.rand(2, 1, *size)
    head = make("learned-confidence", head_site(model, net, images))
    layer = net.get_submodule(head.layer)
    head.weight.data, head.bias.data = layer.weight.data[:1].flatten(1), layer.bias.data[:1]
    logits = model.wrap(net)(images)
    torch.testing.assert_close(head.wrap(model, net)(images), {"logits": logits, "score": logits[:, 0]})


def test_a_network_without_a_layer_takes_no_head():
    with pytest.raises(Inapplicable, match="no linear or convolutional layer"):
        head_site(model_of(Classifier, ScoreFormat("logits", 4, True)), nn.Flatten(), torch.rand(2, 1, 2, 2))
