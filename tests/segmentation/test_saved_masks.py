import csv
import json

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from pixel_toys import blocks, save, scored, write_set

import surefoot
from surefoot import InputError
from surefoot.data.archives import read_array
from surefoot.tasks.segmentation.saved.arrays import SavedArray
from surefoot.tasks.segmentation.task import Segmentation

AFFINE = np.array([[0, -0.7, 0, 12], [0.9, 0, 0, -4], [0, 0, 2.5, 30], [0, 0, 0, 1]])


def logits_for(mask, seed):
    noise = np.random.default_rng(seed).normal(size=(3, *mask.shape))
    return (2.5 * np.moveaxis(np.eye(3)[mask], -1, 0) + noise).astype(np.float32)


def write_outputs(folder, masks, cases, seed=0):
    folder.mkdir(parents=True)
    saved = [logits_for(masks[case], seed + case) for case in cases]
    for case, logits in zip(cases, saved, strict=True):
        np.savez(folder / f"case.{case}.npz", logits=logits)
    return [torch.from_numpy(logits) for logits in saved]


@pytest.fixture
def masks(tmp_path):
    masks = [blocks(number, (8 + 4 * number, 12)) for number in range(6)]
    for number, mask in enumerate(masks):
        save(tmp_path / f"masks/case.{number}.png", mask)
    return masks


def test_folders_of_the_same_cases_are_members_and_others_pool(tmp_path, masks):
    members = [
        write_outputs(tmp_path / f"{seed}a", masks, range(2), seed)
        + write_outputs(tmp_path / f"{seed}b", masks, range(2, 6), seed)
        for seed in (10, 20)
    ]
    folders = [tmp_path / name for name in ("10a", "10b", "20a", "20b")]
    results = surefoot.score(folders, tmp_path / "masks", out=tmp_path / "run")
    mean = [torch.stack(each).softmax(1).mean(0).log() for each in zip(*members, strict=True)]
    for method, logits in (("vanilla", members[0]), ("ensemble", mean)):
        expected = scored(zip(logits, masks, strict=True))
        for name in ("miou", "dice", "nll", "ece", "auroc"):
            assert results.estimate(name, method).value == pytest.approx(expected[name], abs=1e-5)
    assert results.estimate("nll", "vanilla+temperature").value < results["nll"]
    with (tmp_path / "run/cases.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if (row["method"], row["case"]) == ("vanilla", "case.3"))
    alone = scored([(members[0][3], masks[3])])
    assert (float(row["dice"]), float(row["ece"])) == pytest.approx((alone["dice"], alone["ece"]), abs=1e-6)
    assert (tmp_path / "run/report-examples.js").read_text().count("data:image/svg+xml") == 6  # The chart is inline.


def test_validation_and_unfamiliar_outputs(tmp_path, masks):
    write_outputs(tmp_path / "test", masks, range(3))
    write_outputs(tmp_path / "held", masks, range(2, 6))
    others = {"validation": tmp_path / "held", "ood": {"same": tmp_path / "test"}}
    results = surefoot.score(tmp_path / "test", tmp_path / "masks", **others)
    assert results.findings.images == {"validation": 3, "test": 3, "same": 3}
    assert results.estimate("ood_auroc", dataset="same").value == pytest.approx(0.5)


def test_a_void_mask_is_passed_over_and_only_void_masks_are_refused(tmp_path, masks):
    logits = write_outputs(tmp_path / "out", masks, range(6))
    save(tmp_path / "masks/case.0.png", np.full_like(masks[0], 255))
    results, expected = (
        surefoot.score(tmp_path / "out", tmp_path / "masks"),
        scored(zip(logits[1:], masks[1:], strict=True)),
    )
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="every pixel of every mask is void"):
        surefoot.score(tmp_path / "out", tmp_path / "masks", settings={"task.void": [0, 1, 2, 255]})


def test_faults_are_named(tmp_path, masks):
    def fails(message, *names):
        with pytest.raises(InputError, match=message):
            surefoot.score([tmp_path / name for name in names], tmp_path / "masks", methods="vanilla")

    for name, cases in (("a", range(3)), ("copy", range(3)), ("b", range(2, 6))):
        write_outputs(tmp_path / name, masks, cases)
    fails("share some cases", "a", "b")
    fails("identical", "a", "copy")
    file, logits = tmp_path / "a/case.2.npz", logits_for(masks[2], 0)
    for message, arrays in (
        ("Name the array", {"x": logits}),
        ("object values", {"logits": np.array([[None]])}),
        (r"shape \[16, 12, 3\]", {"logits": np.moveaxis(logits, 0, 2)}),
        (r"shape \[3, 12, 16\]", {"logits": logits.transpose(0, 2, 1)}),
        (r"shape \[3, 32, 32\]", {"logits": np.zeros((3, 32, 32))}),
        (r"case\.2\.npz.*NaN", {"logits": logits * np.nan}),
        (r"case\.2\.npz.*do not sum to 1", {"probabilities": logits}),
    ):
        np.savez(file, **arrays)
        fails(message, "a")
    file.write_bytes(b"not a zip")
    fails("cannot be read as .npz", "a")
    file.unlink()
    np.savez(tmp_path / "a/other.npz", logits=logits)
    fails("no mask for other", "a")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8])
def test_a_probability_of_zero_leaves_nll_finite(tmp_path, masks, dtype):
    (tmp_path / "out").mkdir()
    for number, mask in enumerate(masks):
        np.savez(
            tmp_path / f"out/case.{number}.npz", probabilities=np.moveaxis(np.eye(3, dtype=dtype)[mask[::-1]], -1, 0)
        )
    results = surefoot.score(tmp_path / "out", tmp_path / "masks")
    assert all(0.1 < results.estimate("nll", method).value < 88 for method in results.methods)


def test_png_maps_are_the_predictions(tmp_path, masks):
    logits = write_outputs(tmp_path / "out", masks, range(6))[4]
    run = {"methods": "vanilla", "settings": {"task.maps": tmp_path / "maps"}}
    surefoot.score(tmp_path / "out", tmp_path / "masks", **run)
    confidence, predicted = logits.softmax(0).max(0)
    assert np.array_equal(Image.open(tmp_path / "maps/prediction/case.4.png"), predicted)
    assert np.allclose(np.array(Image.open(tmp_path / "maps/confidence/case.4.png")) / 65535, confidence, atol=1e-4)
    with pytest.raises(InputError, match="and no maps"):
        surefoot.score(tmp_path / "out", tmp_path / "masks", settings={"task.maps": tmp_path / "masks"})


@pytest.mark.parametrize("size", [(8, 12, 16), (12, 12, 12)])
@pytest.mark.parametrize("saved_by", ["nnU-Net", "SimpleITK", "nibabel"])
def test_volumes_line_up_and_maps_keep_the_affine(tmp_path, size, saved_by):
    (tmp_path / "labelsTr").mkdir()
    for fold in range(2):
        mask, folder = blocks(fold, size), tmp_path / f"model/fold_{fold}/validation"
        nibabel.save(nibabel.Nifti1Image(mask.astype(np.float32), AFFINE), tmp_path / f"labelsTr/c{fold}.nii.gz")
        folder.mkdir(parents=True)
        probs = 0.1 + 0.7 * np.moveaxis(np.eye(3)[mask if saved_by == "nibabel" else mask.T], -1, 0)
        np.savez_compressed(folder / f"c{fold}.npz", probabilities=probs.astype(np.float32))
        if saved_by == "nnU-Net":
            (folder / f"c{fold}.pkl").write_bytes(b"never read")
    labels = {"background": 0, "head": 1, "tail": 2, "ignore": 3}
    if saved_by == "nnU-Net":
        (tmp_path / "model/dataset.json").write_text(json.dumps({"labels": labels}))
    results = surefoot.score(tmp_path / "model", tmp_path / "labelsTr", settings={"task.maps": tmp_path / "maps"})
    assert (results["dice"], results["confidence"], results.findings.groups) == pytest.approx((1, 0.8, 2))
    assert (results.findings.classes[1] == "head") == (saved_by == "nnU-Net")
    written, confidence = (nibabel.load(tmp_path / f"maps/{kind}/c1.nii.gz") for kind in ("prediction", "confidence"))
    assert np.allclose(written.affine, AFFINE)
    assert np.array_equal(written.get_fdata(), mask)
    assert np.allclose(confidence.get_fdata(), 0.8)


def test_outputs_in_memory():
    masks = np.stack([blocks(seed, (8, 8)) for seed in range(5)])
    logits = np.stack([logits_for(mask, 0) for mask in masks])
    masks[:, 0] = 255
    assert surefoot.score(logits, masks)["nll"] == pytest.approx(scored(zip(logits, masks, strict=True))["nll"])


def test_masks_in_memory_are_read_as_files_are():
    masks = np.stack([blocks(seed, (8, 8), classes=2) for seed in range(5)])
    logits = np.stack([logits_for(mask, 0)[:2] for mask in masks])
    expected = scored(zip(logits, masks, strict=True))["miou"]
    for truth, settings in ((masks * 255, {}), (masks + 1, {"task.first": 1}), (7 - masks, {"task.values": [7, 6]})):
        assert surefoot.score(logits, truth, methods="vanilla", settings=settings)["miou"] == pytest.approx(expected)


def test_validation_outputs_never_join_to_test_masks(tmp_path):
    for split, seed in (("val", 0), ("test", 10)):
        pairs = write_set(tmp_path / "data" / split, seed=seed)
        (tmp_path / split).mkdir()
        for number, (_, mask) in enumerate(pairs):
            np.savez(tmp_path / f"{split}/{number}.npz", logits=logits_for(mask.numpy(), seed + number))

    def nll(truth, **other):
        method = "vanilla+temperature"
        results = surefoot.score(tmp_path / "test", truth, validation=tmp_path / "val", methods=method, **other)
        return results.estimate("nll", method).value, results.findings.images["validation"]

    data = tmp_path / "data"
    assert nll(data) == nll(data / "test/masks", validation_truth=data / "val/masks")
    with pytest.raises(InputError, match="only to masks of the test set"):
        nll(data / "test/masks")
    for number in range(3):
        (tmp_path / f"test/{number}.npz").unlink()
    assert nll(data / "test/masks")[1] == 3


def test_small_outputs_with_classes_last_are_refused(tmp_path):
    save(tmp_path / "masks/a.png", blocks(0, (16, 24), classes=2))
    (tmp_path / "out").mkdir()
    np.savez(tmp_path / "out/a.npz", logits=np.zeros((8, 12, 2)))
    with pytest.raises(InputError, match=r"shape \[8, 12, 2\]"):
        surefoot.score(tmp_path / "out", tmp_path / "masks")


def test_only_the_maps_of_an_earlier_run_are_removed(tmp_path, masks):
    for seed in (10, 20):
        write_outputs(tmp_path / str(seed), masks, range(2), seed)
    write_outputs(tmp_path / "model/fold_all/validation", masks, range(2, 4))
    maps = tmp_path / "maps"
    run = {"truth": tmp_path / "masks", "settings": {"task.maps": maps}}
    surefoot.score([tmp_path / "10", tmp_path / "20"], methods="ensemble", **run)
    assert (maps / "mutual_information").exists()
    (maps / "entropy/mine.png").touch()
    results = surefoot.score(tmp_path / "model", methods="vanilla", **run)
    assert any("training cases" in note for note in results.findings.notes)
    assert not (maps / "mutual_information").exists()
    assert sorted(file.stem for file in (maps / "entropy").iterdir()) == ["case.2", "case.3", "mine"]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("name", "dtype", "order"), [("logits", "<f4", "C"), ("logit", "<f4", "F"), ("logits", ">f8", "C")]
)
def test_arrays_are_read_however_they_lie_and_damage_is_noticed(tmp_path, write, name, dtype, order):
    logits, path = logits_for(blocks(0, (40, 50)), 0), tmp_path / "case.npz"
    write(path, other=np.arange(3, dtype=np.uint8), **{name: logits.astype(dtype, order)})
    array = SavedArray.found_in(path, None)
    array.logits(2).zero_()
    assert array.logits(2).equal(torch.from_numpy(logits))
    content = bytearray(path.read_bytes())
    content[-2000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"case\.npz cannot be read"):
        SavedArray.found_in(path, None).logits(2)


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f2", "F"), (">f2", "C"), ("<f8", "F")])
def test_a_lone_array_is_read_however_it_lies_and_a_later_cut_is_noticed(tmp_path, dtype, order):
    logits, path = logits_for(blocks(0, (120, 100)), 0).astype(dtype, order), tmp_path / "case.npy"
    logits[:-1] = logits[:-1].round()  # only its last class shows that it is no mask
    np.save(path, logits)
    array = SavedArray.found_in(path, "logits")
    array.logits(2).zero_()
    assert array.logits(2).equal(torch.from_numpy(logits.astype(np.float32)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"case\.npy cannot be read"):
        array.logits(2)


def test_compressed_arrays_are_unpacked_once(tmp_path, masks, monkeypatch):
    (folder := tmp_path / "outputs").mkdir()
    for case, mask in enumerate(masks):
        np.savez_compressed(folder / f"case.{case}.npz", logits=logits_for(mask, case))
    read = []
    monkeypatch.setattr(
        f"{SavedArray.__module__}.read_array", lambda path, *more: read.append(path) or read_array(path, *more)
    )
    surefoot.score(folder, tmp_path / "masks")
    assert sorted(read) == sorted(folder.iterdir())


def test_outputs_in_memory_beside_outputs_in_a_folder(tmp_path):
    logits, masks = torch.randn(4, 3, 8, 8), torch.arange(256).view(4, 8, 8) % 3
    for number, each in enumerate(logits):
        np.savez(tmp_path / f"{number}.npz", logits=each.numpy())
    results = surefoot.score(logits, masks, ood={"same": tmp_path}, methods="vanilla")
    assert results.estimate("ood_auroc", dataset="same").value == pytest.approx(0.5)
    for given, message in ((tmp_path, "masks in files"), (list(logits), "one array"), ([tmp_path, logits], "same way")):
        with pytest.raises(surefoot.InputError, match=message):
            surefoot.score(given, masks)


def test_small_maps_give_the_same_in_batches_as_one_at_a_time(tmp_path, monkeypatch):
    rng, members = np.random.default_rng(0), [tmp_path / "first", tmp_path / "second"]
    for folder in (*members, tmp_path / "truth"):
        folder.mkdir()
    for number in range(40):
        mask = rng.integers(3, size=(8, 8), dtype=np.uint8)
        for folder in members:
            np.savez(folder / f"{number}.npz", logits=rng.normal(size=(3, 8, 8)) + 2 * np.eye(3)[mask].T.swapaxes(1, 2))
        scale = 1 + number % 2  # every other mask is larger than its maps
        Image.fromarray(mask.repeat(scale, 0).repeat(scale, 1)).save(tmp_path / "truth" / f"{number}.png")

    def scored():
        results = surefoot.score(members, tmp_path / "truth", max_miss=0.2)
        return [row["value"] or 0 for row in results.rows()], results.guard(members)

    figures, answers = scored()
    monkeypatch.setattr(Segmentation, "batch_size", lambda task, shape: 1)
    single_figures, single_answers = scored()
    assert figures == pytest.approx(single_figures, abs=1e-4)
    for name in ("label", "confidence", "accepted", "expected_dice"):
        torch.testing.assert_close(getattr(answers, name), getattr(single_answers, name))
