import subprocess
import sys

import numpy as np
import pytest
import torch
from synthetic import logits_and_labels, read_metrics

import surefoot
from surefoot.cli import main

REFERENCE = {  # accuracy, then ECE with 10 and with 15 bins, in per cent
    "top1/probs_resnet110_c10_logits.csv": (93.56, 4.750, 4.750),
    "top1/probs_densenet40_c10_logits.csv": (92.42, 5.500, 5.500),
    "top1/probs_resnet110_c100_logits.csv": (71.48, 18.480, 18.480),
    "top1/probs_densenet40_c100_logits.csv": (70.00, 21.156, 21.156),
    "top1/probs_resnet50_birds_logits.csv": (73.14, 1.422, 2.353),
    "top1/gluon_senet154.csv": (81.22, 5.064, 5.064),
    "top1/resnet101.csv": (77.37, 4.913, 4.917),
    "probabilities/lenet-5-cifar-10.npz": (53.08, 10.789, 10.789),
    "probabilities/wideresnet-16-4-cifar-10.npz": (91.09, 5.372, 5.372),
    "probabilities/densenet-bc-100-cifar-100.npz": (75.41, 14.215, 14.215),
}


@pytest.fixture
def saved(tmp_path):
    def save(name="test", rows=1500, sharpness=3.0, seed=0, **changes):
        logits, labels = logits_and_labels(rows, sharpness=sharpness, seed=seed)
        np.savez(tmp_path / name, **({"logits": logits, "labels": labels} | changes))
        return str(tmp_path / f"{name}.npz")

    return save


@pytest.mark.parametrize("name", REFERENCE)
def test_published_figures(real_data, name):
    path = real_data("classifier-outputs.tar.xz") / "classifier-outputs" / name
    ten, fifteen = (surefoot.score(path, bins=bins, methods="vanilla") for bins in (10, 15))
    assert 100 * ten["accuracy"] == pytest.approx(REFERENCE[name][0], abs=0.005)
    assert (100 * ten["ece"], 100 * fifteen["ece"]) == pytest.approx(REFERENCE[name][1:], abs=0.0006)


def test_the_advice_follows_the_evidence(saved):
    overconfident = surefoot.score(saved())
    assert overconfident.recommended == "vanilla+temperature"
    assert "overconfident" in overconfident.verdict
    assert surefoot.score(saved(sharpness=1.0)).recommended == "vanilla+temperature"  # it is free


def test_no_image_is_calibrated_by_its_own_label():
    """Were labels to leak into their own calibration, random ones would be predicted better than by chance."""
    logits, _ = logits_and_labels(200, classes=100)
    labels = torch.randint(100, (200,), generator=torch.Generator().manual_seed(1))
    assert surefoot.score(logits, labels, methods="vanilla+vector")["nll"] > np.log(100) - 0.01


def test_a_validation_set_alone_fits_the_temperature(saved):
    results = surefoot.score(saved(), validation=saved("validation", sharpness=6.0, seed=1))
    temperature = surefoot.fit_temperature(*logits_and_labels(1500, sharpness=6.0, seed=1))
    logits, labels = logits_and_labels(1500, sharpness=3.0)
    expected = torch.nn.functional.cross_entropy(logits / temperature, labels).item()
    assert results.estimate("nll", "vanilla+temperature").value == pytest.approx(expected, rel=1e-5)
    assert results.findings.advice.basis == "validation"


def test_advice_that_the_test_set_contradicts_is_withheld(saved):
    verdict = surefoot.score(saved(sharpness=1.0), validation=saved("validation", sharpness=6.0, seed=1)).verdict
    assert "The test images contradict the validation images" in verdict.splitlines()[0]
    assert "is recommended" not in verdict
    assert "results.guard(" not in verdict


def test_several_files_are_an_ensemble(saved):
    logits, labels = logits_and_labels(1500, sharpness=3.0)
    other = logits + torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    results = surefoot.score([saved(), saved("second", logits=other)])
    expected = torch.nn.functional.nll_loss(((logits.softmax(1) + other.softmax(1)) / 2).log(), labels).item()
    assert results.estimate("nll", "ensemble").value == pytest.approx(expected, rel=1e-5)
    with pytest.raises(surefoot.InputError, match="identical"):
        surefoot.score([saved(), saved()])
    with pytest.raises(surefoot.InputError, match="rows or labels"):
        surefoot.score([saved(), saved("second", seed=1)])


def test_top_class_files_give_what_they_allow(tmp_path):
    logits, labels = logits_and_labels(sharpness=3.0)
    confidence, predicted = logits.double().softmax(1).max(1)
    table = np.column_stack([labels, predicted, confidence])
    np.savetxt(tmp_path / "top.csv", table, "%.17g", ",", header="true_label,pred_label,confidence", comments="")
    top, full = surefoot.score(tmp_path / "top.csv"), surefoot.score(logits, labels)
    assert [top[name] for name in ("accuracy", "ece", "auroc")] == pytest.approx(
        [full[name] for name in ("accuracy", "ece", "auroc")], abs=1e-5
    )
    assert not {"nll", "brier"} & {row["metric"] for row in top.rows() if row["value"] is not None}
    assert top.estimate("ece", "vanilla+temperature").value < top["ece"] / 2


def test_the_command_line(saved, tmp_path, capsys):
    run = tmp_path / "run"
    assert main(["score", saved(), "--ood", saved("odd", sharpness=1.0, seed=1), "--out", str(run)]) == 0
    assert "+temperature*" in capsys.readouterr().out
    metrics = read_metrics(run)
    assert all(low <= value <= high for value, low, high in metrics.values())
    assert metrics["vanilla", "odd", "none", "0", "ood_auroc"][0] > 0.7
    assert "surefoot score" in (run / "report.html").read_text()
    assert main(["score", saved(sharpness=1.0), "--out", str(tmp_path / "other")]) == 0
    assert main(["compare", str(run), str(tmp_path / "other"), "--out", str(tmp_path / "both.html")]) == 0
    assert "other" in (tmp_path / "both.html").read_text()
    assert main(["compare", str(run), str(tmp_path / "other"), "--out", str(run / "report.html")]) == 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"logits": np.full((1500, 5), np.nan)}, "NaN"),
        ({"labels": np.full(1500, 7)}, "7"),
        ({"labels": np.zeros(10)}, "10"),
        ({"logits": np.zeros((0, 5)), "labels": np.zeros(0)}, "test.npz"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(saved, tmp_path, capsys, changes, cause):
    assert main(["score", saved(**changes), "--out", str(tmp_path / "run")]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_untouched(saved, tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    for name in ("report.html", "run.json"):
        (tmp_path / "mine" / name).write_text("{}")
    assert main(["score", saved(), "--out", str(tmp_path / "mine")]) == 2
    assert "not a surefoot run" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["{}", "{}"]
    assert main(["score", saved(), "--out", saved("file")]) == 2


def test_help_does_not_import_torch():
    code = "from surefoot.cli import main, sys; main(['--help']); main(['audit', '-h']); print('torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "audit" in printed
    assert printed.endswith("False\n")
