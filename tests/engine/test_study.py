import shutil
from pathlib import Path

import pytest
import torch
from synthetic import read_metrics, write_folders

import surefoot
from surefoot.engine.study_file import read_study
from surefoot.methods import MethodSpec
from surefoot.predictors import training

STUDIES = Path(__file__).parents[2] / "studies"


def test_a_study_learns_and_leaves_a_run_that_opens_again(study_file, tmp_path, watcher):
    state = torch.get_rng_state()
    results = surefoot.study(study_file, out=tmp_path / "run")
    assert torch.equal(state, torch.get_rng_state())
    assert results["accuracy"] > 0.7
    assert results.findings.images == {"train": 90, "validation": 30, "test": 60}
    assert sum(title.startswith("Training network") for title in watcher.take()) == 4  # the ensemble reuses vanilla
    metrics = read_metrics(tmp_path / "run")
    assert metrics["vanilla", "test", "none", "0", "accuracy"][0] == pytest.approx(results["accuracy"])
    assert {key[0] for key in metrics if key[1:4] == ("test", "noise", "0.3")} == {*results.methods, "guard"}
    opened = surefoot.Results.load(tmp_path / "run").save(tmp_path / "copy")
    for name in ("report.html", "metrics.csv", "per_class.csv"):
        assert (opened.folder / name).read_bytes() == (tmp_path / "run" / name).read_bytes()


def test_only_missing_work_is_done(study_file, tmp_path, watcher):
    def again(**settings):
        surefoot.study(study_file, out=tmp_path / "run", settings=settings)
        return watcher.take()

    again()
    assert again() == []
    assert again(**{"shifts.blur": [1]}) == ["Shift: blur 1"]
    assert [title for title in again(members=3) if "Training" in title] == ["Training network 3 (plain)"]
    shutil.copy(tmp_path / "test/red/0-1.png", tmp_path / "test/red/0-0.png")
    assert again() == ["Clean test images", "Shift: noise 0.3"]
    (tmp_path / "net.py").write_text((tmp_path / "net.py").read_text().replace("ReLU", "ELU"))
    assert "Training network 1 (plain)" in again()


@pytest.mark.parametrize("patience", [7, 33])
def test_an_interrupted_study_resumes_to_the_same_figures(study_file, tmp_path, watcher, patience):
    surefoot.study(study_file, out=tmp_path / "unbroken")
    watcher.patience = patience
    with pytest.raises(KeyboardInterrupt):
        surefoot.study(study_file, out=tmp_path / "broken")
    watcher.take()
    surefoot.study(study_file, out=tmp_path / "broken")
    assert watcher.steps[0][1] < 4 * 90  # the epochs that had ended are kept
    assert read_metrics(tmp_path / "broken") == read_metrics(tmp_path / "unbroken")


def test_a_network_too_large_to_store_each_epoch_gives_the_same_figures(study_file, tmp_path, watcher, monkeypatch):
    surefoot.study(study_file, out=tmp_path / "each epoch")
    watcher.take()
    monkeypatch.setattr(training, "_SMALL_STATE_BYTES", 0)
    monkeypatch.setattr(training, "_STATE_BYTES_A_SECOND", 0)
    watcher.patience = 12
    with pytest.raises(KeyboardInterrupt):
        surefoot.study(study_file, out=tmp_path / "spaced")
    watcher.take()
    surefoot.study(study_file, out=tmp_path / "spaced")
    assert watcher.steps[0][1] == 4 * 90  # no epoch of the training in flight was stored
    assert read_metrics(tmp_path / "spaced") == read_metrics(tmp_path / "each epoch")


def test_a_truncated_cache_is_redone(study_file, tmp_path, watcher):
    surefoot.study(study_file, out=tmp_path / "run")
    before = read_metrics(tmp_path / "run")
    for entry in (tmp_path / "run/cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    surefoot.study(study_file, out=tmp_path / "run")
    assert read_metrics(tmp_path / "run") == before


def test_test_labels_decide_nothing(study_file, tmp_path, watcher):
    first = surefoot.study(study_file).findings
    (tmp_path / "test/red").rename(tmp_path / "swap")
    (tmp_path / "test/blue").rename(tmp_path / "test/red")
    (tmp_path / "swap").rename(tmp_path / "test/blue")
    second = surefoot.study(study_file).findings
    assert second.estimate("accuracy").value < first.estimate("accuracy").value - 0.3
    assert second.advice == first.advice
    assert [method.fitted for method in second.methods] == [method.fitted for method in first.methods]


def test_unknown_classes_are_never_trained_on(study_file, watcher):
    results = surefoot.study(study_file, settings={"data.unknown": ["green"], "methods": "vanilla"})
    assert results.findings.classes == ("blue", "red")
    assert (results.findings.images["test"], results.findings.images["unknown classes"]) == (40, 20)
    assert results.findings.images["train"] + results.findings.images["validation"] == 80
    assert results.estimate("ood_auroc", dataset="unknown classes").defined


def test_dropout_for_training_is_chosen_where_it_is_not_given(study_file, watcher):
    results = surefoot.study(study_file, settings={"dropout.p": None, "methods": "dropout-training"})
    assert sum(title.startswith("Trying dropout") for title in watcher.take()) == 3
    assert "after activations" in results.findings.methods[0].fitted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training.epoch": 3}, "training: Unknown key 'epoch'. Did you mean 'epochs'"),
        ({"metods": ["vanilla"]}, "Did you mean 'methods'"),
        ({"methods": ["mc_dropout"]}, "Did you mean 'mc-dropout'"),
        ({"methods": ["vanilla+temprature"]}, "Did you mean 'temperature'"),
        ({"shifts.noize": [1]}, "Did you mean 'noise'"),
        ({"shifts.noise": {"to": 1, "stepp": 1}}, "Did you mean 'step'"),
        ({"training.augment.flop": 1}, "Did you mean 'flip'"),
        ({"training.epochs": "many"}, "training.epochs: .*integer"),
        ({"dropout.p": 1.5}, "dropout.p"),
        ({"data.validation": 1.5}, "share"),
        ({"data.test": "train"}, "sets that do not overlap"),
    ],
)
def test_a_faulty_study_is_named(study_file, watcher, settings, message):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.study(study_file, settings=settings)


def test_the_demo_runs_offline(tmp_path, watcher):
    demo = Path(surefoot.__file__).parent / "demo_data" / "study.toml"
    results = surefoot.study(demo, settings={"training.epochs": 1, "members": 2, "shifts": "none", "data.limit": 400})
    assert results["accuracy"] > 0.7
    assert len(results.findings.classes) == 8


@pytest.mark.parametrize(
    "name", ["fashion-mnist", "cifar100-resnet18", "cifar100-mobilenetv2", "cifar10-ood", "gtsrb-ood", "resisc45-ood"]
)
def test_one_step_of_each_full_recipe(name, tmp_path, watcher):
    write_folders(tmp_path / "train", per_class=2, seed=1)
    write_folders(tmp_path / "test", per_class=1)
    full = read_study(STUDIES / f"{name}.toml", tmp_path, {"data": {}})
    assert all(MethodSpec.parse(method) for method in full.methods)
    settings = {
        "data": {"train": "train", "test": "test", "validation": 0.34, "ood": {}, "unknown": []},
        "model": {"size": 28, "classes": None},
        "training": {"epochs": 1, "finetune_epochs": 1, "mixed_precision": False},
        "methods": ["finetuned-mcd"],
        "dropout.passes": 2,
        "shifts": [f"{shift}={strengths[-1]}" for shift, strengths in full.shifts],
    }
    results = surefoot.study(STUDIES / f"{name}.toml", data=tmp_path, settings=settings)
    assert results.estimate("nll").defined
    assert len(results.findings.sweeps) == len(full.shifts)
