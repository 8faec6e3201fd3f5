import copy
import shutil

import pytest
import torch
from PIL import Image
from synthetic import CLASSES, colour_net, write_folders
from torchvision import datasets, transforms

import surefoot
from surefoot.engine.building import timing

PLAIN = {"mean": 0, "std": 1, "shifts": "none", "progress": False}


def plain_accuracy(model, folder):
    images, labels = zip(*datasets.ImageFolder(folder, transforms.ToTensor()), strict=True)
    return (model(torch.stack(images)).argmax(1) == torch.tensor(labels)).float().mean().item()


def test_the_usual_audit(photos):
    model = colour_net()
    expected, before = plain_accuracy(model, photos), copy.deepcopy(model.train().state_dict())
    results = surefoot.audit(model, photos, mean=0, std=1, progress=False)
    assert results["accuracy"] == pytest.approx(expected)
    assert results.methods == [
        "vanilla",
        "vanilla+temperature",
        "vanilla+auto",
        "vanilla+shift-aware",
        "dropout-inference",
    ]
    assert set(results.findings.skipped) == {"mc-dropout", "ensemble"}
    assert [sweep.shift for sweep in results.findings.sweeps] == ["noise", "blur", "rotation"]
    assert "p = " in results.findings.methods[-1].fitted
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)


def test_a_normalisation_is_never_assumed(photos):
    with pytest.raises(surefoot.InputError, match="mean"):
        surefoot.audit(colour_net(), photos, progress=False)


def test_a_dataset_brings_its_own_preprocessing(photos):
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.1, 0.2, 0.1], [0.5] * 3)])
    options = {"methods": "vanilla", "shifts": {"noise": [0.2]}, "progress": False}
    own = surefoot.audit(colour_net(), datasets.ImageFolder(photos, normalised), **options)
    stated = surefoot.audit(colour_net(), photos, mean=[0.1, 0.2, 0.1], std=0.5, **options)
    assert own["nll"] == pytest.approx(stated["nll"], rel=1e-4)


@pytest.mark.parametrize("method", ["mc-dropout", "ensemble", "finetuned", "dropout-training"])
def test_a_method_asked_for_by_name_is_never_left_out(photos, method):
    with pytest.raises(surefoot.InputError, match=f"{method} cannot be used"):
        surefoot.audit(colour_net(), photos, methods=method, **PLAIN)


def test_one_folder_as_test_and_unfamiliar_set_is_not_separable(photos):
    results = surefoot.audit(colour_net(dropout=0.2), photos, ood={"same": photos}, **PLAIN)
    assert "mc-dropout" in results.methods
    for method in results.methods:
        assert results.estimate("ood_auroc", method, dataset="same").value == pytest.approx(0.5, abs=1e-3)


def test_each_network_sees_each_image_once(photos, tmp_path, monkeypatch):
    for seed in range(3):
        torch.save(colour_net(seed).state_dict(), tmp_path / f"{seed}.pt")
    seen, call = [], timing.NetworkPredictor._run
    monkeypatch.setattr(timing, "_time", lambda *_: 1.0)
    monkeypatch.setattr(timing.NetworkPredictor, "_run", lambda *both: seen.append(len(both[1])) or call(*both))
    methods = "vanilla,vanilla+temperature,vanilla+isotonic,dropout-inference,ensemble,ensemble+temperature"
    options = PLAIN | {
        "dropout": 0.1,
        "dropout_at": "blocks",
        "shifts": "noise=0.1",
        "weights": sorted(tmp_path.glob("*.pt")),
    }
    surefoot.audit(colour_net(), photos, methods=methods, **options)
    made_up = 3  # to load the guard again: its stored outputs, those of the rebuilt network, and a trial answer
    assert sum(seen) == 3 * 60 * 2 + made_up


def test_sampling_leaves_the_plain_network_its_own_figures(photos):
    alone, beside = (
        surefoot.audit(colour_net(dropout=0.2), photos, **PLAIN | {"methods": methods, "shifts": "noise=0.1"})
        for methods in ("vanilla,vanilla+temperature", "vanilla,vanilla+temperature,mc-dropout,dropout-inference")
    )
    for method in alone.methods:
        assert beside.estimate("nll", method).value == alone.estimate("nll", method).value
    assert beside.estimate("nll", "mc-dropout").value != alone.estimate("nll", "vanilla").value


def test_a_model_with_dropout_throughout_gets_no_more_unasked(photos):
    model = colour_net()
    model[1] = torch.nn.Sequential(model[1], *(torch.nn.Dropout(0.01) for _ in range(10)))
    usual = surefoot.audit(model, photos, **PLAIN)
    assert "mc-dropout" in usual.methods
    assert "dropout throughout" in usual.findings.skipped["dropout-inference"]
    assert "dropout-inference" in surefoot.audit(model, photos, **PLAIN, dropout=0.1, dropout_at="blocks").methods


def test_changed_weights_never_get_stale_results(photos, tmp_path):
    model, options = colour_net(), PLAIN | {"methods": "vanilla", "out": tmp_path / "run"}
    first = surefoot.audit(model, photos, **options)["accuracy"]
    model[8].weight.data.neg_()
    flipped = surefoot.audit(model, photos, **options)
    assert flipped["accuracy"] == pytest.approx(plain_accuracy(model, photos))
    assert flipped["accuracy"] < first - 0.5
    assert "guess" in flipped.verdict.splitlines()[0] or "chance" in flipped.verdict.splitlines()[0]


def test_batch_size_changes_no_result(photos, monkeypatch):
    options = PLAIN | {"methods": "mc-dropout+temperature", "shifts": "noise=0.2"}
    figures = [surefoot.audit(colour_net(dropout=0.3), photos, **options).estimate("nll", shift="noise", strength=0.2)]
    monkeypatch.setattr("surefoot.core.task.Task.batch_size", lambda *_: 5)
    figures += [surefoot.audit(colour_net(dropout=0.3), photos, **options).estimate("nll", shift="noise", strength=0.2)]
    assert figures[0].value == pytest.approx(figures[1].value, rel=1e-5)


def test_test_images_in_the_training_set_are_left_out_and_counted(photos, tmp_path):
    train = write_folders(tmp_path / "train", seed=1)
    for number in range(4):
        shutil.copy(photos / f"red/0-{number}.png", train / f"red/renamed-{number}.png")
    results = surefoot.audit(colour_net(), photos, train=train, dropout=0.1, dropout_at="blocks", **PLAIN)
    assert {"finetuned", "finetuned-mcd"} <= set(results.methods)
    assert results.findings.images["test"] == 56
    assert "4 of 60 test images" in results.verdict


def test_own_shifts(photos, tmp_path):
    def darken(images, strength):
        return images * (1 - strength)

    for path in shutil.copytree(photos, tmp_path / "night").rglob("*.png"):
        Image.new("RGB", (12, 12)).save(path)
    options = PLAIN | {"shifts": {darken: [1]}, "methods": "vanilla+temperature"}
    results = surefoot.audit(colour_net(), photos, shifted=tmp_path / "night", **options)
    by_function, by_folder = (results.estimate("nll", shift=name, strength=1).value for name in ("darken", "night"))
    assert by_function == pytest.approx(by_folder)
    assert by_function > results["nll"]


def test_groups_widen_the_intervals_and_a_limit_samples_every_class(photos):
    rows = [f"{name}/0-{number}.png,{name},{name}{number // 10}" for name in CLASSES for number in range(20)]
    (photos / "list.csv").write_text("\n".join(["file,label,patient", *rows]))
    assert surefoot.audit(colour_net(), photos / "list.csv", methods="vanilla", **PLAIN).findings.groups == 6
    (photos / "list.csv").unlink()
    limited = surefoot.audit(colour_net(), photos, limit=20, methods="vanilla", **PLAIN).findings
    assert all(0 < row[1] < 20 for row in limited.tables[0].rows)


def test_nan_outputs_are_named(photos):
    class Fragile(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) / (images.flatten(1).amax(1, keepdim=True) > 0)

    Image.new("RGB", (12, 12)).save(photos / "red/black.png")
    with pytest.raises(surefoot.InputError, match=r"NaN.*on red/black.png"):
        surefoot.audit(Fragile(), photos, methods="vanilla", **PLAIN)


def test_the_verdict_names_what_stays_honest_under_shift(tmp_path):
    def swap_colours(images, strength):
        return images.roll(1, dims=1)

    overconfident = colour_net()
    overconfident[8].weight.data *= 10
    options = PLAIN | {"methods": "vanilla,vanilla+temperature", "shifts": {swap_colours: [1]}}
    verdict = surefoot.audit(overconfident, write_folders(tmp_path / "photos", 60), **options).verdict
    assert "Your model + temperature stays the most honest" in verdict


def test_whatever_changes_the_outputs_changes_the_cache_key(photos, tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self, tensor=1.0, buffer=1.0, entry=1.0):
            super().__init__()
            self.net, self.tensor, self.table = colour_net(), torch.tensor(tensor), {"scale": entry}
            self.register_buffer("buffer", torch.tensor(buffer), persistent=False)

        def forward(self, images):
            return self.net(images) * self.tensor * self.buffer * self.table["scale"]

    def nll(model, method):
        return surefoot.audit(model, photos, methods=method, out=tmp_path / "run", **PLAIN)["nll"]

    changes = [{}, {"tensor": 2.0}, {"buffer": 3.0}, {"entry": 4.0}]
    assert len({nll(Scaled(**change), "vanilla") for change in changes}) == 4
    assert len({nll(surefoot.add_dropout(colour_net(), p), "mc-dropout") for p in (0.05, 0.6)}) == 2


def test_a_file_that_the_models_file_imports_is_part_of_the_key(photos, tmp_path, watcher):
    (tmp_path / "own_layers.py").write_text("from synthetic import colour_net\ndef make(): return colour_net()")
    (tmp_path / "net.py").write_text("from own_layers import make\ndef build(): return make()")

    def steps():
        options = PLAIN | {"methods": "vanilla", "out": tmp_path / "run", "progress": True}
        surefoot.audit(f"{tmp_path}/net.py:build", photos, **options)
        return watcher.take()

    assert steps()
    assert not steps()
    (tmp_path / "own_layers.py").write_text("# changed")
    assert steps()
