"""Which output is judged, and whether it is logits or probabilities, is decided by evidence."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from colour_toys import FLOATS, LABELS, LOGITS, NLL, Colours, audit
from torch import nn

import surefoot
from surefoot import Guard, InputError

Pair = namedtuple("Pair", ["embedding", "head"])


def features(logits):
    return torch.cat([logits.flip(1), logits.roll(1, 1), logits[:, :2] * 0], 1)


@pytest.mark.parametrize(
    "end",
    [
        lambda z: (features(z), z),
        lambda z: (z.roll(1, 1), z),
        lambda z: (z, z / 2),
        lambda z: [z.sum(), [features(z), z.softmax(1)]],
        lambda z: {"output": features(z), "class": z},
        lambda z: {"aux": 3 * z, "logits": z},
        lambda z: Pair(features(z), z),
        lambda z: z.softmax(1).clamp(1e-4, 1 - 1e-4) + 1e-5,
        lambda z: torch.stack([z.softmax(1), z.softmax(1)]).sum(0),
        lambda z: z.log_softmax(1).exp(),
        lambda z: (z.softmax(1) * 255).floor() / 255,
    ],
)
def test_the_class_scores_are_found_and_read_rightly(end):
    results = audit(Colours(end))
    assert results["accuracy"] == 1
    assert results["nll"] == pytest.approx(NLL, abs=5e-3)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    "end",
    [
        lambda z: z.sigmoid().clamp(0.001, 0.999),
        lambda z: (z.sigmoid() + z.sigmoid()) / 2,
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: (z.sigmoid(), (-z).sigmoid()),
        lambda z: torch.cat([-z, z], 1).sigmoid(),
    ],
)
def test_a_sigmoid_is_known_whatever_follows_it(end, scripted):
    model, is_ant = Colours(lambda z: end(z[:, :1])).eval(), torch.from_numpy(LABELS == 0)
    data = torch.utils.data.TensorDataset(FLOATS, is_ant.long())
    expected = nn.functional.binary_cross_entropy_with_logits(LOGITS[:, 0], is_ant.float()).item()
    assert audit(torch.jit.trace(model, FLOATS) if scripted else model, data)["nll"] == pytest.approx(expected, 1e-3)


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    expected = nn.functional.cross_entropy(LOGITS / 10, torch.from_numpy(LABELS)).item()
    assert audit(Colours(lambda z: z / 10 + 0.5))["nll"] == pytest.approx(expected, 1e-4)


def test_the_choice_is_named_in_the_verdict_and_kept_by_the_guard(tmp_path):
    model = Colours(lambda z: (features(z), z.softmax(1)))
    assert "Output 1 (shape [3]" in " ".join(audit(model, out=tmp_path).verdict.split())
    assert Guard.load(tmp_path, model=model)(FLOATS).label.tolist() == LABELS.tolist()


def test_an_onnx_graph_with_several_outputs_is_judged_saved_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    free = {"input_names": ["x"], "output_names": ["output", "head"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(Colours(lambda z: (features(z), z)), (FLOATS,), tmp_path / "net.onnx", dynamo=False, **free)
    assert audit(str(tmp_path / "net.onnx"), out=tmp_path / "run")["nll"] == pytest.approx(NLL, 1e-4)
    Guard.load(tmp_path / "run").export(tmp_path / "guard.onnx")
    (labels,) = runtime.InferenceSession(tmp_path / "guard.onnx").run(["label"], {"images": FLOATS.numpy()})
    assert labels.tolist() == LABELS.tolist()


def test_where_no_output_fits_the_user_is_asked_and_can_answer():
    model = Colours(lambda z: (z.roll(1, 1), z.roll(2, 1)))
    with pytest.raises(InputError, match=r"none of them clearly fits.*model\.output="):
        audit(model)
    assert audit(model, settings={"model.output": 1})["accuracy"] == 0


def test_values_that_contradict_their_sigmoid_are_a_question():
    model = Colours(lambda z: 255 * z.sigmoid())
    with pytest.raises(InputError, match=r"unclear.*model\.kind=logits"):
        audit(model)
    assert audit(model, settings={"model.kind": "logits"})["accuracy"] == 1


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("sureness", [1, 100])
def test_a_multi_label_model_is_known_by_its_sigmoids(sureness, scripted):
    model = Colours(lambda z: (sureness * (z + 0.3)).sigmoid()).eval()
    model = torch.jit.trace(model, FLOATS) if scripted else model
    assert "sigmoids that do not sum to 1" in audit(model).verdict
    with pytest.raises(InputError, match="multi-label"):
        audit(model, task="classification")


def calibrated(classes, rows=400):
    probs = (3 * torch.randn(rows, classes, generator=torch.Generator().manual_seed(0))).softmax(1)
    return probs, torch.multinomial(probs, 1, generator=torch.Generator().manual_seed(1))[:, 0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda p: p + 1e-4,
        lambda p: p - 1e-4,
        lambda p: p.clamp(min=0.004),
        lambda p: (p * 255).floor() / 255,
        lambda p: (p * 255).round().to(torch.uint8),
        lambda p: (p * 256 - 128).round().clamp(max=127).to(torch.int8),
    ],
)
def test_rounded_and_quantised_probabilities_are_probabilities(spoil):
    probs, labels = calibrated(10)
    results = surefoot.score(spoil(probs), labels, methods="vanilla")
    assert results["confidence"] == pytest.approx(probs.amax(1).mean().item(), abs=0.015)


def test_one_damaged_row_does_not_turn_probabilities_into_logits():
    probs, labels = calibrated(3)
    probs[7, 0] = 70
    with pytest.raises(InputError, match="row 8"):
        surefoot.score(probs, labels)


def test_probabilities_that_are_named_logits_are_a_question(tmp_path):
    probs, labels = calibrated(3)
    np.savez(tmp_path / "saved.npz", logits=probs, labels=labels)
    with pytest.raises(InputError, match=r"sum to 1.*--kind probabilities"):
        surefoot.score(tmp_path / "saved.npz")
    results = surefoot.score(tmp_path / "saved.npz", kind="probabilities", methods="vanilla")
    assert results["confidence"] == pytest.approx(probs.amax(1).mean().item(), abs=1e-5)


@pytest.mark.parametrize("form", ["rows", "sigmoid", "pixels", "half"])
def test_a_scorer_and_fit_temperature_refuse_the_wrong_kind(form):
    probs, labels = calibrated(2)
    if form == "pixels":
        probs, labels = probs.view(4, 10, 10, 2).movedim(-1, 1), labels.view(4, 10, 10)
    probs = {"sigmoid": probs[:, 1], "half": probs.half()}.get(form, probs)
    with pytest.raises(InputError, match="probs="):
        scorer = surefoot.Scorer()
        for row in range(len(probs)):
            scorer.update(probs[row : row + 1], labels[row : row + 1])
    with pytest.raises(InputError, match=r"probs\.log"):
        surefoot.fit_temperature(probs, labels)
    with pytest.raises(InputError, match="logits="):
        surefoot.Scorer().update(probs=probs.float().logit(1e-6), labels=labels)


def test_a_scorer_takes_an_untrained_networks_logits_and_probabilities_just_over_1():
    probs, labels = calibrated(2)
    surefoot.Scorer().update(0.05 + probs[:, 1] / 20, labels)
    scorer = surefoot.Scorer()
    scorer.update(probs=probs[:, 1] + 1e-3, labels=labels)
    assert scorer.compute()["confidence"] == pytest.approx(probs.amax(1).mean().item(), abs=2e-3)


def test_mc_dropout_refuses_torchscript_and_what_may_be_features():
    network = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 3)).eval()
    for scripted in (torch.jit.script(network), torch.jit.trace(network, FLOATS)):
        with pytest.raises(InputError, match="TorchScript"):
            surefoot.MCDropout(scripted)
    with pytest.raises(InputError, match="8 and 3 channels"):
        surefoot.MCDropout(nn.Sequential(nn.Dropout(), Colours(lambda z: (features(z), z))))(FLOATS)
