"""Images are joined to the right masks however the files are named, or the user is asked."""

import numpy as np
import pytest
import torch
from pixel_toys import Threshold, audit, blocks, photograph, save, write_set

import surefoot
from surefoot import InputError


def write(root, image, *masks, count=4, first=1):
    """Images on which `Threshold` is always right. Only the first kind of mask is the truth."""
    for number in range(first, first + count):
        truth = blocks(number, (24, 24))
        save(root / image.format(number), (photograph(truth, number, 0.04) * 255).astype(np.uint8))
        for kind, name in enumerate(masks):
            save(root / name.format(number), blocks(number + 100 * kind, (24, 24)))


def notes(results):
    return " ".join(results.findings.notes)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{:02}_test.tif", "masks/{:02}_manual1.png"),
        ("images/ct-{}.png", "labels/lesion{}_L.png"),
        ("images/{}.png", "1st_manual/{}.png"),
        ("Original/{}.png", "Ground Truth/{}.png"),
        ("ISIC_Input/ISIC_{}.png", "ISIC_GroundTruth/ISIC_{}_segmentation.png"),
        ("images/a/x{}.png", "annotations/trimaps/x{}.png"),
        ("test/{}.png", "testannot/{}.png"),
        ("val/{}.png", "val_labels/{}_L.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.bmp", "{}.png"),
        ("test/photo_{}.png", "test/drawn_{}.png"),
        ("patient{0}/{0}_sat.png", "patient{0}/{0}_1stHO.png"),
    ],
)
def test_names_may_differ_by_any_prefix_or_suffix(tmp_path, image, mask):
    write(tmp_path, image, mask, first=9)
    results = audit(Threshold(), tmp_path)
    assert (results["miou"], results.findings.images["test"]) == (1, 4)


def test_saved_outputs_join_masks_that_lie_among_images(tmp_path):
    write(tmp_path / "set", "{}.png", "{}_drawn.png")
    (tmp_path / "out").mkdir()
    for number in (1, 2, 4):
        np.savez(tmp_path / f"out/unet_{number}.npz", logits=5 * np.eye(3)[blocks(number, (24, 24))].transpose(2, 0, 1))
    assert surefoot.score(tmp_path / "out", tmp_path / "set", methods="vanilla")["miou"] == 1


@pytest.mark.parametrize(
    ("image", "mask"), [("{}", "1{}"), ("p1_{}", "p2_{}"), ("val_{}", "train_{}"), ("{}_scan1", "{}_drawn2")]
)
def test_masks_of_other_images_are_not_joined(tmp_path, image, mask):
    write(tmp_path, f"images/{image}.png", f"masks/{mask}.png")
    with pytest.raises(InputError, match="has no mask for"):
        audit(Threshold(), tmp_path)


def test_with_two_folders_of_masks_the_user_chooses_and_the_report_names_the_truth(tmp_path):
    write(tmp_path, "test/images/{}_test.png", "test/1st_manual/{}_manual1.png", "test/mask/{}_test_mask.png", first=2)
    with pytest.raises(InputError, match=r"1st_manual, mask\b.*task.masks=1st_manual"):
        audit(Threshold(), tmp_path)
    results = audit(Threshold(), tmp_path, {"masks": "1st_manual"}, ood={"same": tmp_path})
    assert results["miou"] == 1 and "The truth is the masks in test/1st_manual (the files *manual1)" in notes(results)


def test_copies_predictions_and_another_splits_masks_are_no_second_truth(tmp_path):
    write(tmp_path, "val_images/{}.png", "val_masks/{}.png", "train_masks/{}.png", "val_predictions/{}.png")
    for number in range(1, 5):
        save(tmp_path / f"val_visible/{number}.png", 100 * blocks(number, (24, 24)))
    assert audit(Threshold(), tmp_path)["miou"] == 1


@pytest.mark.parametrize("folders", [("", ""), ("images/", "masks/")])
def test_with_two_kinds_of_mask_in_one_folder_the_user_chooses(tmp_path, folders):
    write(tmp_path, folders[0] + "{}L.png", folders[1] + "{}L_1stHO.png", folders[1] + "{}L_2ndHO.png")
    with pytest.raises(InputError, match=r"1stHO.*2ndHO.*task.mask_tag"):
        audit(Threshold(), tmp_path)
    assert audit(Threshold(), tmp_path, {"mask_tag": "1st"})["miou"] == 1


def test_class_folders_with_altered_copies_hold_no_masks(tmp_path):
    for name in ("cat/{}.png", "cat/{}_flipped.png", "dog/{}.png", "dog/{}_flipped.png"):
        write(tmp_path, name, first=10 * ord(name[0]), count=6)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24 * 24, 2))
    assert audit(model, tmp_path, channels=1).findings.profile.task == "classification"


def test_the_cityscapes_root(tmp_path):
    label_ids = np.array([7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33, 0], np.uint8)
    for split, city in (("train", "aachen"), ("val", "lindau"), ("val", "munster"), ("test", "berlin")):
        classes, name = blocks(len(city), (48, 48), 20), f"{split}/{city}/{city}_000001_000019"
        save(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", classes * 12)
        save(tmp_path / f"gtFine/{name}_gtFine_labelIds.png", label_ids[classes] * (split != "test"))
        for other in ("color", "instanceIds"):
            save(tmp_path / f"gtFine/{name}_gtFine_{other}.png", classes // 2)
    results = audit(Threshold(levels=[number * 12 / 255 for number in range(19)]), tmp_path)
    assert (results["miou"], results.findings.images["test"], results.findings.classes[13]) == (1, 2, "car")


def test_a_value_one_past_the_last_class_advises_void(tmp_path):
    write(tmp_path, "images/{}.png", "masks/{}.png")
    model = Threshold(levels=(0.1, 0.5))
    with pytest.raises(InputError, match=r"give --set task\.void=2\.") as refusal:
        audit(model, tmp_path)
    assert "task.first=1" not in str(refusal.value)
    assert audit(model, tmp_path, {"void": 2})["miou"] == 1


def test_the_camvid_root(real_data):
    model = Threshold(levels=np.linspace(1, 0, 11).tolist(), channels=3)
    results = audit(model, real_data("camvid.tar.xz") / "CamVid", size=32, limit=2)
    assert "masks in testannot" in notes(results) and "pixels of value 11 count as unlabelled" in notes(results)
    assert results.findings.classes[0] == "Sky" and results.findings.profile.background is None


def test_a_guard_answers_every_image_below_a_folder_and_no_mask(tmp_path):
    for split in ("train", "test"):
        write_set(tmp_path / split, [(8, 8)] * 3, seed=len(split) * 10)
    write(tmp_path, "monday/{}.png", "monday/{}_mask.png", count=2)
    write(tmp_path, "tuesday/late/{}.png", "tuesday/late/{}.bmp", count=1)
    files = audit(Threshold(), tmp_path / "test").guard(tmp_path).file
    expected = [f"{split}/images/{number}.png" for split in ("train", "test") for number in range(3)]
    expected += ["monday/1.png", "monday/2.png", "tuesday/late/1.png", "tuesday/late/1.bmp"]
    assert sorted(files) == sorted(str(tmp_path / name) for name in expected)
