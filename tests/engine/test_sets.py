"""The sets of one run share their classes and preprocessing, and no image."""

import shutil

import pytest
import timm
import torch
from PIL import Image
from synthetic import colour_net, logits_and_labels, write_folders
from torch.nn.utils import prune
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

import surefoot
from surefoot.core.images import ImageSet, Preprocess
from surefoot.data.loader import Loader

QUICK = {"methods": "vanilla", "shifts": "none", "progress": False}
PLAIN = QUICK | {"mean": 0, "std": 1}


def test_class_names_mean_the_same_in_every_set(photos, tmp_path):
    other = write_folders(tmp_path / "blur", seed=1, classes=("green", "red"))
    (other / "red").rename(other / "Red")
    results = surefoot.audit(colour_net(), photos, shifted=other, **PLAIN | {"shifts": None})
    assert results.estimate("accuracy", shift="blur", strength=1).value > 0.7
    (other / "Red").rename(other / "wolf")
    with pytest.raises(surefoot.InputError, match="wolf"):
        surefoot.audit(colour_net(), photos, validation=other, **PLAIN)


def test_stating_a_datasets_own_normalisation_changes_nothing(photos):
    images, labels = zip(*datasets.ImageFolder(photos, transforms.ToTensor()), strict=True)
    images, labels = (torch.stack(images) - 0.3) / 0.25, torch.tensor(labels)
    expected = torch.nn.functional.cross_entropy(colour_net()(images), labels).item()
    for stated in ({}, {"mean": 0.3, "std": 0.25}, {"mean": 0, "std": 1}):
        results = surefoot.audit(colour_net(), TensorDataset(images, labels), **QUICK, **stated)
        assert results["nll"] == pytest.approx(expected, rel=1e-4)


def test_what_a_dataset_leaves_unclear_is_asked(photos):
    shrunk = datasets.ImageFolder(photos, transforms.Compose([transforms.Resize(8), transforms.ToTensor()]))
    with pytest.raises(surefoot.InputError, match="same transform"):
        surefoot.audit(colour_net(), shrunk, ood=photos, **QUICK)
    with pytest.raises(surefoot.InputError, match="mean=0, std=1"):
        surefoot.audit(timm.create_model("test_resnet", num_classes=3), shrunk, **QUICK)


def test_overlap_is_found_under_any_transform(photos):
    cropped = datasets.ImageFolder(photos, transforms.Compose([transforms.RandomCrop(12, 2), transforms.ToTensor()]))
    assert (
        surefoot.audit(colour_net(), photos, train=Subset(cropped, range(5, 15)), **PLAIN).findings.images["test"] == 50
    )


def test_one_overlapping_image_is_spoken_of_as_one(photos):
    train = Subset(datasets.ImageFolder(photos, transforms.ToTensor()), [5])
    warnings = surefoot.audit(colour_net(), photos, train=train, **PLAIN).findings.warnings
    assert "1 of 60 test images is also in the training set, and was left out." in warnings


def test_shifted_sets_hold_no_validation_image(photos, tmp_path):
    validation = write_folders(tmp_path / "validation", seed=1)
    with pytest.raises(surefoot.InputError, match="also in the validation set"):
        surefoot.audit(colour_net(), photos, validation=validation, shifted={"copy": validation}, **PLAIN)


def test_a_group_keeps_its_fold_in_another_set():
    def images(prefix, count):
        groups = [f"patient {number // 2}" for number in range(count)]
        return ImageSet(prefix, [f"{prefix}{number}" for number in range(count)], None, None, (), groups=groups)

    loader = Loader(images("day", 40), Preprocess(), 0, torch.device("cpu"), lambda shape: 8)
    assert loader.with_same_folds(images("night", 26)).folds.tolist() == loader.folds[:26].tolist()


def test_saved_rows_that_are_in_both_files_are_left_out(tmp_path):
    logits, labels = logits_and_labels(100, classes=2)
    rows = [f"{number}.png,{label},{a},{b}" for number, ((a, b), label) in enumerate(zip(logits, labels, strict=True))]
    for name, part in (("test", rows[:60]), ("validation", rows[50:])):
        (tmp_path / f"{name}.csv").write_text("\n".join(["file,label,logit_0,logit_1", *part]))
    results = surefoot.score(tmp_path / "test.csv", validation=tmp_path / "validation.csv")
    assert results.findings.images == {"validation": 40, "test": 60}


def test_an_unknown_class_need_only_be_in_the_test_set(study_file, tmp_path, watcher):
    shutil.rmtree(tmp_path / "train/green")
    assert surefoot.study(study_file, settings={"data.unknown": ["Green"], "methods": "vanilla"}).findings.ood
    with pytest.raises(surefoot.InputError, match="Did you mean 'green'"):
        surefoot.study(study_file, settings={"data.unknown": ["gren"]})


def test_a_pruned_model_is_finetuned_from_inside_an_evaluation_loop(photos, tmp_path):
    model, train = colour_net(), write_folders(tmp_path / "train", seed=1)
    prune.l1_unstructured(model[3], "weight", 0.2)
    options = PLAIN | {"methods": "finetuned", "dropout": 0.1, "dropout_at": "blocks"}
    with torch.inference_mode():
        results = surefoot.audit(model, photos, train=train, **options)
    assert results["accuracy"] > 0.7
    assert results.verdict.startswith("Your model (finetuned) ")


def test_an_image_of_a_size_that_the_model_refuses_is_explained(photos):
    Image.new("RGB", (9, 9)).save(photos / "red/small.png")
    flat = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 12, 3))
    with pytest.raises(surefoot.InputError, match=r"3×9×9.*--size"):
        surefoot.audit(flat, photos, **PLAIN)


def test_a_limit_picks_the_same_images_of_a_copy(photos, tmp_path):
    for path in shutil.copytree(photos, tmp_path / "copy").rglob("*.png"):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    results = surefoot.audit(colour_net(), photos, shifted=tmp_path / "copy", limit=20, **PLAIN)
    assert results.estimate("nll", shift="copy", strength=1).value == pytest.approx(results["nll"])
