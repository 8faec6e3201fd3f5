"""A multi-label model through the whole engine: methods, verdict, promises, guard, predict and export."""

import csv

import pandas as pd
import pytest
import torch
from multilabel.tag_toys import LABELS, logits_and_truth, pixels_and_truth, tagger, write_images
from simulated_gpu import simulated_gpu
from sklearn.metrics import average_precision_score, log_loss
from torch.utils.data import TensorDataset

import surefoot
from surefoot.engine.progress import Progress
from surefoot.predicting import predict

PIXELS, TRUTH = pixels_and_truth(200)
OPTIONS = {"mean": 0, "std": 1, "progress": False, "classes": LABELS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for seed in range(2):
        torch.save(tagger(seed).state_dict(), folder / f"{seed}.pt")
    methods = "vanilla,vanilla+temperature,vanilla+isotonic,vanilla+knn,dropout-inference,"
    methods += "ensemble+platt,ensemble+mutual-information"
    return surefoot.audit(
        tagger(),
        TensorDataset(PIXELS, TRUTH),
        weights=[folder / "0.pt", folder / "1.pt"],
        methods=methods,
        shifts={"brightness": [0.5]},
        ood={"noise": TensorDataset(torch.rand(40, 3, 8, 8, generator=torch.Generator().manual_seed(0)))},
        guard="ensemble+platt",
        max_miss={"red": 0.2},
        out=folder / "run",
        **OPTIONS,
    )


def test_an_ensemble_averages_each_label_s_probability(run):
    with torch.no_grad():
        probs = torch.stack([tagger(seed)(PIXELS / 255).double().sigmoid() for seed in range(2)]).mean(0)
    assert run.estimate("nll", "ensemble+mutual-information").value == pytest.approx(
        log_loss(TRUTH.flatten(), probs.flatten()), abs=1e-4
    )
    assert run.estimate("map", "ensemble+platt").value == pytest.approx(average_precision_score(TRUTH, probs), abs=1e-4)
    assert run.estimate("nll", "vanilla+temperature").value < run.estimate("nll", "vanilla").value
    assert run.estimate("map", "dropout-inference").value > 0.9
    assert run.estimate("precision", "vanilla", shift="brightness", strength=0.5).value < run["precision"]


@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_wrappers_average_each_label(sigmoid):
    members, images = [tagger(seed, sigmoid) for seed in range(2)], PIXELS[:20] / 255
    with torch.no_grad():
        each = torch.stack([tagger(seed)(images).sigmoid() for seed in range(2)])
    prediction = surefoot.Ensemble(members, multilabel=True)(images)
    entropies = [torch.distributions.Bernoulli(probs).entropy() for probs in (each.mean(0), each)]
    torch.testing.assert_close(prediction.probs, each.mean(0), atol=1e-5, rtol=0)
    torch.testing.assert_close(prediction.mutual_information, entropies[0] - entropies[1].mean(0), atol=1e-4, rtol=0)
    sampled = surefoot.MCDropout(members[0].insert(4, torch.nn.Dropout(0.1)), multilabel=True)(images)
    assert sampled.label.shape == (20, 3) and sampled.mutual_information.max() > 0


def test_the_saved_guard_its_csv_and_its_graph_agree(run, tmp_path):
    guard, (pixels, _) = surefoot.Guard.load(run.folder, tagger()), pixels_and_truth(20, seed=1)
    answers = guard(pixels)
    assert torch.equal(answers.accepted, run.guard(pixels).accepted)
    write_images(tmp_path / "new", pixels)
    (tmp_path / "new" / "broken.png").write_bytes(b"no image")
    predict(guard, [str(tmp_path / "new")], Progress(), csv=tmp_path / "tags.csv")
    *rows, broken = csv.DictReader((tmp_path / "tags.csv").read_text().splitlines())
    assert broken["reason"] == "unreadable"
    for row, tags, accepted, probs in zip(rows, answers.label, answers.accepted, answers.probs, strict=True):
        assert set(filter(None, row["name"].split("|"))) == {
            name for name, has in zip(LABELS, tags & accepted, strict=True) if has
        }
        assert row["accepted"] == str(bool(accepted.all())).lower()
        assert float(row["p_red"]) == pytest.approx(float(probs[2]), abs=1e-5)
    pytest.importorskip("onnxscript")
    guard.export(tmp_path / "guard.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "guard.onnx")
    for name in ("label", "accepted", "probs"):
        (found,) = session.run([name], {"images": (pixels / 255).numpy()})
        torch.testing.assert_close(torch.from_numpy(found), getattr(answers, name), atol=1e-3, rtol=0)


def test_the_promises_hold_and_the_report_describes_fresh_data():
    offsets = torch.tensor([3.0, 0, -3, 0, 2, -2])
    results = surefoot.score(
        *logits_and_truth(4000, offsets=offsets), max_error=0.1, max_miss={"2": 0.1, "labels": 0.15}
    )
    assert all(promise.kept for promise in results.findings.guard.promises)
    logits, truth = logits_and_truth(40_000, seed=1, offsets=offsets)
    answers = results.guard(logits)
    tags, missed = answers.label & answers.accepted, truth & ~answers.label & answers.accepted
    real = {
        "answered": tags.sum() / answers.label.sum(),
        "answered_error": (tags & ~truth).sum() / tags.sum(),
        "missed": missed.sum() / truth.sum(),
        "missed:2": missed[:, 2].sum() / truth[:, 2].sum(),
        "images_referred": (~answers.accepted).any(1).float().mean(),
    }
    assert real["answered_error"] < 0.1 and real["missed:2"] < 0.1
    for name, value in real.items():
        assert results.estimate(name, "guard").low <= value <= results.estimate(name, "guard").high, name
    assert "accepted tags are false" in results.guard.promise and "“2” is missed" in results.guard.promise


def test_the_guard_never_drops_a_tag_of_the_model_unseen():
    logits, truth = logits_and_truth(2000, offsets=6.0)  # as from training with a large weight on the positives
    answers = surefoot.score(logits, truth).guard(logits)
    assert (answers.label | ~answers.accepted)[logits > 0].all() and (~answers.label)[logits > 0].any()
    assert answers.confidence[answers.accepted].min() >= 0.8
    stricter = surefoot.score(logits, truth, settings={"task.tag_threshold": 0.99}).guard(logits)
    assert stricter.accepted.sum() > answers.accepted.sum()


def test_runs_that_follow_each_other_rank_their_own_outputs():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(300, 4, generator=generator)
    truth = torch.bernoulli(logits.sigmoid(), generator=generator)
    for outputs, labels in ((logits, truth), (logits.flip(1), truth), (logits.flip(1), truth.flip(1))):
        results = surefoot.score(outputs, labels, progress=False)
        expected = average_precision_score(labels, outputs)
        for method in ("vanilla", "vanilla+temperature"):
            assert results.estimate("map", method).value == pytest.approx(expected)


def test_the_verdict_names_the_worst_label():
    logits, truth = logits_and_truth(1500, 3)
    logits[:, 1] = torch.randn(1500, generator=torch.Generator().manual_seed(5)) - 5
    pandas = pytest.importorskip("pandas")
    results = surefoot.score(pandas.DataFrame(logits.numpy(), columns=["cat", "hedgehog", "dog"]), truth)
    assert "never finds “hedgehog”" in results.verdict.partition("\n")[0]
    shuffled = surefoot.score(logits_and_truth(1500, 3, seed=9)[0], truth)
    assert "better than guessing" in shuffled.verdict.partition("\n")[0]


def test_a_guard_of_saved_outputs_reads_new_ones_as_the_run_did():
    logits, truth = logits_and_truth(300)
    guard = surefoot.score(logits.sigmoid(), truth).guard
    answers = guard(logits[:20].sigmoid())
    torch.testing.assert_close(guard(logits[3].sigmoid()).probs, answers.probs[3:4])
    torch.testing.assert_close(guard(logits[:20], kind="logits").probs, answers.probs, atol=1e-3, rtol=0)
    with pytest.raises(surefoot.InputError, match="outside"):
        guard(logits[:20])
    assert guard(logits[:3].sigmoid().index_fill(0, torch.tensor(1), torch.nan)).reason[1] == "unreadable"
    assert guard.survey(guard((logits - 6).sigmoid())).drifted


def test_a_study_trains_on_lists_of_labels(tmp_path):
    pixels, truth = pixels_and_truth(240)
    names = write_images(tmp_path, torch.nn.functional.interpolate(pixels, 28))
    cells = (";".join(name for name, has in zip(LABELS, row, strict=True) if has) or "none" for row in truth.tolist())
    (tmp_path / "all.csv").write_text("file,labels\n" + "".join(map("{},{}\n".format, names, cells)))
    (tmp_path / "study.toml").write_text(
        'methods = ["vanilla", "vanilla+platt"]\nshifts = "none"\n[model]\nname = "lenet5"\nchannels = 3\n'
        '[data]\ntrain = "all.csv"\ntest = 0.25\n[training]\nepochs = 8\nbatch_size = 16\n'
    )
    results = surefoot.study(tmp_path / "study.toml", progress=False)
    assert results.guard.classes == LABELS and results["map"] > 0.8


def test_a_simulated_gpu_gives_the_same_figures():
    options = OPTIONS | {"shifts": "none", "methods": "vanilla,vanilla+platt", "max_miss": {"red": 0.2}}
    expected = surefoot.audit(tagger(), TensorDataset(PIXELS, TRUTH), device="cpu", **options)
    with simulated_gpu() as device:
        found = surefoot.audit(tagger(), TensorDataset(PIXELS, TRUTH), device=device, **options)
    for ours, theirs in zip(found.rows(), expected.rows(), strict=True):
        assert ours["value"] == pytest.approx(theirs["value"], abs=1e-3, nan_ok=True), theirs


def test_truth_with_a_row_for_each_label_needs_a_row_for_an_image_without_any():
    logits, truth = (each[:, : len(LABELS)] for each in logits_and_truth(300))
    truth[0] = 0
    outputs = pd.DataFrame(logits.numpy(), columns=[f"logit_{each}" for each in LABELS]).assign(
        file=[f"{n}.png" for n in range(300)]
    )
    rows = [(f"{image}.png", LABELS[label]) for image, label in truth.nonzero().tolist()]
    with pytest.raises(surefoot.InputError, match="--task multilabel"):
        surefoot.score(outputs, pd.DataFrame(rows, columns=["file", "label"]))
    with pytest.raises(surefoot.InputError, match=r"none for 0\.png.*with an empty label"):
        surefoot.score(outputs, pd.DataFrame(rows, columns=["file", "label"]), task="multilabel")
    rows += [(f"{image}.png", "") for image in range(300) if not truth[image].any()]
    results = surefoot.score(outputs, pd.DataFrame(rows, columns=["file", "label"]), task="multilabel")
    assert results["map"] == pytest.approx(average_precision_score(truth, logits), abs=1e-6)
