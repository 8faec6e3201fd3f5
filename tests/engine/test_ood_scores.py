import shutil

import numpy as np
import pixel_toys
import pytest
import torch
from detection.scenes import squares
from detection.test_models import colour_finder, small_ssd
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from synthetic import colour_net, logits_and_labels, read_metrics, write_folders
from torch import nn

import surefoot
from surefoot.tasks.detection.models.heads import Queries
from surefoot.tasks.detection.models.merging import Merger
from surefoot.tasks.detection.options import DetectionOptions

PLAIN = {"mean": 0, "std": 1, "shifts": "none", "progress": False}


def ood_aurocs(run):
    return {key[0]: values[0] for key, values in read_metrics(run).items() if key[4] == "ood_auroc"}


def test_a_renamed_copy_never_meets_itself_in_the_bank(photos, tmp_path):
    (copies := tmp_path / "copies").mkdir()
    for number, path in enumerate(photos.rglob("*.png")):
        shutil.copy(path, copies / f"copy{number}.png")
    methods = "knn,mahalanobis,vim,p-norm,mc-dropout+temperature+fdbd"
    surefoot.audit(colour_net(dropout=0.01), photos, ood=copies, methods=methods, out=tmp_path / "run", **PLAIN)
    *exact, sampled = ood_aurocs(tmp_path / "run").values()
    assert exact == pytest.approx([0.5] * 4, abs=0.002) and sampled == pytest.approx(0.5, abs=0.05)


def test_no_fold_finds_itself_in_the_bank_that_all_folds_share(photos, tmp_path):
    alike = write_folders(tmp_path / "alike", seed=1)
    surefoot.audit(colour_net(), photos, ood=alike, methods="knn", out=tmp_path / "run", **PLAIN)
    assert ood_aurocs(tmp_path / "run")["vanilla+knn"] == pytest.approx(0.5, abs=0.15)  # at distance 0, it would be 1


def test_an_ensemble_is_measured_against_its_training_images(photos, tmp_path):
    train, grey = write_folders(tmp_path / "train", seed=1), write_folders(tmp_path / "grey", classes=["grey"])
    nets, weights = [colour_net(seed) for seed in (0, 1)], [tmp_path / "0.pt", tmp_path / "1.pt"]
    for net, file in zip(nets, weights, strict=True):
        torch.save(net.state_dict(), file)
    options = {"methods": "ensemble+temperature+knn", "weights": weights, "train": train, "ood": grey}
    surefoot.audit(colour_net(), photos, out=tmp_path / "run", **options, **PLAIN)

    def features(net, folder):
        from torchvision import datasets, transforms

        images = torch.stack([image for image, _ in datasets.ImageFolder(folder, transforms.ToTensor())])
        return nn.functional.normalize(net[:-1](images).detach().double())

    scores = [
        -sum(torch.cdist(features(net, folder), features(net, train)).amin(1) for net in nets)
        for folder in (photos, grey)
    ]
    expected = roc_auc_score([1] * 60 + [0] * 20, torch.cat(scores))
    assert ood_aurocs(tmp_path / "run")["ensemble+temperature+knn"] == pytest.approx(expected, abs=0.002)


def test_saved_outputs_get_the_scores_that_they_can(tmp_path):
    logits, labels = logits_and_labels(200)
    unknown = logits_and_labels(100, sharpness=0.5, seed=1)[0]
    results = surefoot.score(logits, labels, ood=unknown, out=tmp_path / "run")
    expected = roc_auc_score([1] * 200 + [0] * 100, logsumexp(torch.cat([logits, unknown]).numpy(), 1))
    assert ood_aurocs(tmp_path / "run")["vanilla+energy"] == pytest.approx(expected, abs=1e-5)
    assert "features" in results.findings.skipped["vanilla+knn"]
    with pytest.raises(surefoot.InputError, match="only probabilities"):
        surefoot.score(logits.softmax(1), labels, methods="energy")
    assert not surefoot.score(logits, labels).findings.skipped


@pytest.mark.parametrize("method", ["vanilla+energy", "vanilla+temperature+energy", "ensemble+energy"])
def test_pixels_are_ranked_by_their_members_raw_logits(tmp_path, method):
    rng = np.random.default_rng(0)
    inside, outside = rng.normal(0, 3, (2, 6, 3, 8, 8)), rng.normal(0, 2, (2, 6, 3, 8, 8))
    for case in range(6):
        pixel_toys.save(tmp_path / f"masks/{case}.png", pixel_toys.blocks(case, (8, 8)))
        for name, values in (("in", inside), ("out", outside)):
            for member in range(2):
                (tmp_path / f"{name}{member}").mkdir(exist_ok=True)
                np.savez(tmp_path / f"{name}{member}/{name * (name == 'out')}{case}.npz", logits=values[member, case])
    test, ood = ([tmp_path / f"{name}{member}" for member in range(2)] for name in ("in", "out"))
    surefoot.score(test, tmp_path / "masks", ood={"other": ood}, methods=method, out=tmp_path / "run")
    members = 2 if method.startswith("ensemble") else 1
    energies = logsumexp(np.concatenate([inside, outside], 1)[:members], 2).mean(0).ravel()
    expected = roc_auc_score([1] * 384 + [0] * 384, energies)
    assert ood_aurocs(tmp_path / "run")[method] == pytest.approx(expected, abs=1e-3)


def test_boxes_are_ranked_by_their_class_logits_where_there_are_any(tmp_path):
    data, other = squares(tmp_path / "data", 6), squares(tmp_path / "other", 5, (48, 80))
    options = {"ood": other, "shifts": "none", "progress": False, "settings": {"task.threshold": 0.38}}
    methods = "vanilla,max-softmax,energy,entropy,platt+entropy"
    surefoot.audit(small_ssd(), data, methods=methods, out=tmp_path / "run", **options)
    plain, softmax, energy, entropy, calibrated = ood_aurocs(tmp_path / "run").values()
    assert plain == softmax != energy != entropy == calibrated
    with pytest.raises(surefoot.InputError, match="only a class and its confidence"):
        surefoot.audit(colour_finder, data, classes=["green", "other", "red"], methods="energy", **options)


@pytest.mark.parametrize("merge", ["heads", "clusters"])
def test_a_box_keeps_the_mean_logits_of_the_classes_that_count(merge):
    logits = torch.tensor([[5.0, -9, 1, 0], [3, -9, 2, 0]]).view(2, 1, 1, 4)
    merger = Merger((0, -1, 1), DetectionOptions(merge=merge))
    (found,) = merger.boxes(merger.shortlists([Queries(logits, torch.full((2, 1, 1, 4), 0.5))]))
    assert found.logits.tolist() == [[4, 1.5]]
