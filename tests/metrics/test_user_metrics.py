"""Metrics that a user registers, through `score` and `Scorer`."""

import math
import pickle

import pytest
import torch
from sklearn import metrics as sk
from synthetic import logits_and_labels, read_metrics

import surefoot
from surefoot.metrics.registry import METRICS

LOGITS, LABELS = logits_and_labels(400, sharpness=2)


def scored(logits=LOGITS, labels=LABELS, size=150, **options):
    scorer = surefoot.Scorer(**options)
    for batch in zip(logits.split(size), labels.split(size), strict=True):
        scorer.update(*batch)
    return scorer


def test_a_run_reports_checks_and_reopens_them(tmp_path):
    @surefoot.register_metric("top2", label="top-2 accuracy", better="higher")
    def top2(probs, labels, k=2):
        """Among the likeliest two."""
        return (probs.topk(k, dim=1).indices == labels[:, None]).any(1)

    surefoot.register_metric("loss")(lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels))
    results = surefoot.score(LOGITS, LABELS, methods="vanilla,vanilla+temperature", out=tmp_path, fail_if="top2<0.99")
    assert results["top2"] == pytest.approx(sk.top_k_accuracy_score(LABELS, LOGITS, k=2))
    assert "top2" in results.failed[0]
    for method in results.methods:
        own, built_in = results.estimate("loss", method), results.estimate("nll", method)
        assert own.value == pytest.approx(built_in.value, abs=1e-5)
        assert (own.low, own.high) == pytest.approx((built_in.low, built_in.high), rel=0.15)
    assert sum(key[-1] == "top2" for key in read_metrics(tmp_path)) == len(results.methods)
    assert "Among the likeliest two." in (tmp_path / "report.html").read_text("utf-8")
    del METRICS["top2"]
    reopened = surefoot.Results.load(tmp_path)
    assert reopened["top2"] == results["top2"]
    assert "top2" in reopened._repr_html_()


def test_a_new_or_edited_metric_is_not_served_from_the_cache(tmp_path):
    def run():
        return surefoot.score(LOGITS, LABELS, methods="vanilla", out=tmp_path)

    confidence = run()["confidence"]
    surefoot.register_metric("mine")(lambda confidence: confidence)
    assert run()["mine"] == pytest.approx(confidence)
    surefoot.register_metric("mine")(lambda confidence: 2 * confidence)
    assert run()["mine"] == pytest.approx(2 * confidence)


def test_a_share_gets_the_interval_of_accuracy():
    surefoot.register_metric("right")(lambda correct: correct.numpy())
    found = scored().intervals()
    assert (found["right"].low, found["right"].high) == pytest.approx((found["accuracy"].low, found["accuracy"].high))


@pytest.mark.parametrize("size", [1, 400])
def test_the_form_is_told_apart_at_any_batch_size(size):
    def picky(labels, predicted):
        if len(labels.unique()) < 2:
            raise ValueError("only one class")
        return sk.f1_score(labels, predicted, average="macro")

    surefoot.register_metric("picky")(picky)
    surefoot.register_metric("squeezed")(lambda probs: probs.amax(1, keepdim=True).squeeze())
    found = scored(LOGITS[:30], LABELS[:30], size).compute()
    assert found["picky"] == pytest.approx(sk.f1_score(LABELS[:30], LOGITS[:30].argmax(1), average="macro"))
    assert found["squeezed"] == pytest.approx(found["confidence"])


def test_pixels_leave_out_void_ones_and_take_bounded_memory():
    sizes = []
    surefoot.register_metric("each")(lambda correct: correct)
    surefoot.register_metric("whole", interval=False)(
        lambda correct: sizes.append(len(correct)) or correct.double().mean()
    )
    generator = torch.Generator().manual_seed(0)
    logits, masks = (
        torch.randn(8, 2, 256, 256, generator=generator),
        torch.randint(2, (8, 256, 256), generator=generator),
    )
    masks[:3], masks[:, :40] = logits[:3].argmax(1), 255
    scorer = scored(logits, masks, 3, metrics=["each", "whole", "accuracy"])
    found = scorer.intervals()
    assert found["each"].value == pytest.approx(found["accuracy"].value)
    assert found["whole"].value == pytest.approx(found["accuracy"].value, abs=0.005)
    assert math.isnan(found["whole"].low) and sizes[-1] == 1 << 17
    assert scored(logits, masks, 8, metrics="whole").compute()["whole"] == found["whole"].value


def test_scorers_pickle_and_merge_with_a_lambda_that_changes_its_input():
    surefoot.register_metric("median")(lambda confidence: confidence.mul_(2).median())
    first, second = scored(LOGITS[:100], LABELS[:100]), scored(LOGITS[100:], LABELS[100:])
    found, confidence = first.merge(pickle.loads(pickle.dumps(second))).compute(), LOGITS.softmax(1).amax(1)
    assert found["median"] == pytest.approx(2 * confidence.median().item())
    assert found["confidence"] == pytest.approx(confidence.mean().item())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda probs: probs.missing, "'bad' failed .AttributeError"),
        (lambda probs: 1 / 0, "'bad' failed .ZeroDivisionError"),
        (lambda probs: probs, "'bad' returned the shape"),
        (lambda probs: None, "'bad' returns should be"),
        (lambda y_true: 0, "parameter 'y_true'"),
        (lambda: 0, "asks for no input"),
    ],
)
def test_a_faulty_metric_is_named(function, cause):
    with pytest.raises(surefoot.InputError, match=cause):
        surefoot.register_metric("bad")(function)
        scored().compute()


@pytest.mark.parametrize("name", ["ece", "recall", "answered"])
def test_the_names_of_all_tasks_are_taken(name):
    with pytest.raises(surefoot.InputError, match="already has"):
        surefoot.register_metric(name)(lambda correct: correct)
