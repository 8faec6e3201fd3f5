"""A guard that is called again and again repeats a record of its work. The answers must stay those of a plain call."""

import copy
import logging
import random

import pandas as pd
import pytest
import torch
from synthetic import colour_net, write_folders
from torch import nn

import surefoot

CALLS = 12  # more than it takes for a record to be made
entered = []


class Before(nn.Module):
    """Changes the images in the way that `Before.change` says, and notes that its Python ran."""

    change = staticmethod(lambda images: images)

    def forward(self, images):
        entered.append(True)
        return self.change(images)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    model = nn.Sequential(Before(), colour_net())
    options = {"methods": "vanilla+temperature", "shifts": "none", "progress": False, "mean": 0, "std": 1}
    surefoot.audit(model, write_folders(folder / "photos", 30), out=folder / "run", **options)
    return folder / "run", model


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def guard(saved, request):
    return surefoot.Guard.load(*saved, request.param)


def warm_up(guard):
    for _ in range(CALLS):
        guard(torch.full((2, 3, 12, 12), 0.5))


def assert_plain_answers(guard):
    """Return whether the network's Python still ran."""
    ran = False
    for seed in range(4):
        images = torch.rand(2, 3, 12, 12, generator=torch.Generator().manual_seed(seed)) * (seed + 1) / 4
        random.seed(seed)
        with surefoot.no_fast_paths("recording"):
            expected = guard(images)
        random.seed(seed), entered.clear()
        found = guard(images)
        ran |= bool(entered)
        for name in ("label", "confidence", "accepted", "unfamiliar", "probs", "signals"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name), rtol=0, atol=1e-6)
    return ran


def test_a_record_gives_the_plain_answers_without_running_the_network_s_python(guard, caplog):
    with caplog.at_level(logging.INFO, "surefoot"):
        warm_up(guard)
    assert not any(f"'{name}'" in caplog.text for name in ("recording", "torchscript", "cuda-graph"))
    assert not assert_plain_answers(guard)


def test_a_record_serves_where_torchscript_is_gone(saved, monkeypatch, caplog):
    guard = surefoot.Guard.load(*saved, "cpu")
    monkeypatch.delattr(torch._C, "_create_graph_by_tracing")
    with caplog.at_level(logging.INFO, "surefoot"):
        warm_up(guard)
    assert "the fast path 'torchscript'" in caplog.text
    assert not assert_plain_answers(guard)


def saved_outputs(kind, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(rows, 2 if kind == "two classes" else 10, generator=generator)
    if kind == "multi-label":
        return logits, torch.bernoulli(logits.sigmoid(), generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    if kind == "top class":
        confidence, predicted = logits.softmax(1).max(1)
        return pd.DataFrame({"pred_label": predicted, "confidence": confidence}), labels
    return (torch.stack([logits, logits.flip(0) / 3]) if kind == "ensemble" else logits), labels


@pytest.mark.parametrize("kind", ["classes", "two classes", "multi-label", "top class", "ensemble"])
def test_a_guard_of_saved_outputs_answers_alike_from_a_record(kind, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    guard = surefoot.score(*saved_outputs(kind, 600, 0), max_miss={"1": 0.2}, progress=False).guard
    for seed in range(1, 2 * CALLS):
        outputs = saved_outputs(kind, 3, seed)[0]
        with surefoot.no_fast_paths("recording"):
            expected = guard(outputs)
        found = guard(outputs)
        for name in ("label", "confidence", "accepted", "unfamiliar", "probs", "signals"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name), rtol=0, atol=0)
    assert "Falling back" not in caplog.text


UNCAPTURABLE = {
    "a literal": lambda images: images * torch.tensor([0.9], device=images.device),
    "a list of positions": lambda images: images[:, [2, 1, 0]],
    "an upload": lambda images: images * torch.ones(()).to(images.device),
}


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_work_that_no_graph_can_hold_is_still_recorded_and_leaves_the_device_usable(guard, name, monkeypatch):
    monkeypatch.setattr(Before, "change", staticmethod(UNCAPTURABLE[name]))
    warm_up(guard)
    assert not assert_plain_answers(guard)
    assert torch.rand(3, device=guard.device).lt(1).all()
    assert guard.device.type == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()


def test_answers_are_the_caller_s_own(guard):
    warm_up(guard)
    first = guard(torch.zeros(2, 3, 12, 12))
    kept = first.probs.clone()
    guard(torch.rand(2, 3, 12, 12)).probs.zero_()
    assert torch.equal(first.probs, kept)
    assert torch.equal(copy.deepcopy(guard)(torch.zeros(2, 3, 12, 12)).label, first.label)


UNREPEATABLE = {
    "a branch": lambda images: images if images.max() > 0.3 else images.flip(1),
    "a value": lambda images: images * round(images.max().item()),
    "a hidden count": lambda images: images / (1 + len(images[images > 0.99999]) + len(images[images < 0.01])),
    "a length": lambda images: images / (1 + torch.arange((images < 0.01).sum()).numel()),
    "numpy": lambda images: torch.from_numpy(images.cpu().numpy() ** 2).to(images.device),
    "chance": lambda images: images * random.random(),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_network_that_a_record_would_misrepresent_is_run_plainly(guard, name, monkeypatch, caplog):
    monkeypatch.setattr(Before, "change", staticmethod(UNREPEATABLE[name]))
    with caplog.at_level(logging.INFO, "surefoot"):
        warm_up(guard)
    assert "the fast path 'recording'" in caplog.text
    assert assert_plain_answers(guard)


def test_an_image_that_gives_nan_is_still_referred(guard, monkeypatch):
    monkeypatch.setattr(Before, "change", staticmethod(lambda images: images / images.amax((1, 2, 3), keepdim=True)))
    warm_up(guard)
    answers = guard(torch.stack([torch.zeros(3, 12, 12), torch.rand(3, 12, 12)]))
    assert answers.unreadable.tolist() == [True, False]


HIDDEN_FROM_A_TRACER = {
    "data": lambda images: images.data.mean((1, 2, 3)) < 0.2,
    "a new tensor": lambda images: torch.tensor([each.mean() < 0.2 for each in images], device=images.device),
}


@pytest.mark.parametrize("name", HIDDEN_FROM_A_TRACER)
def test_a_choice_that_depends_on_the_images_is_never_kept_as_a_constant(guard, name, monkeypatch):
    def inverted_if_dark(images):
        return torch.where(HIDDEN_FROM_A_TRACER[name](images).view(-1, 1, 1, 1), 1 - images, images)

    monkeypatch.setattr(Before, "change", staticmethod(inverted_if_dark))
    warm_up(guard)
    assert_plain_answers(guard)


def test_an_image_on_which_the_model_raises_is_still_referred(saved, monkeypatch):
    def looked_up(images):  # the place is out of range for a blank image
        return images * torch.ones(4)[(images.amax((1, 2, 3), keepdim=True) + 1e-3).reciprocal().long()]

    guard = surefoot.Guard.load(*saved, "cpu")
    monkeypatch.setattr(Before, "change", staticmethod(looked_up))
    warm_up(guard)
    answers = guard(torch.stack([torch.zeros(3, 12, 12), torch.rand(3, 12, 12)]))
    assert answers.unreadable.tolist() == [True, False]
