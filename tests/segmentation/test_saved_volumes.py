import nibabel
import numpy as np
import pytest
from pixel_toys import blocks

import surefoot
from surefoot import InputError
from surefoot.cli import main

AFFINE = np.diag([2.0, 3, 4, 1])


def write(path, voxels, affine=AFFINE, dtype=None):
    path.parent.mkdir(exist_ok=True)
    nibabel.Nifti1Image(voxels, affine, dtype=dtype).to_filename(path)


@pytest.fixture
def cases(tmp_path):
    """Cubes, in which a wrong order of axes would still fit."""
    masks = np.stack([blocks(case, (8, 8, 8), classes=2) for case in range(6)])
    for case, mask in enumerate(masks):
        write(tmp_path / f"masks/{case}.nii.gz", mask)
    return masks, (0.3 + 0.4 * masks + np.random.default_rng(0).normal(0, 0.2, masks.shape)).clip(0, 1)


@pytest.mark.parametrize("form", ["sigmoid", "softmax", "scaled", "npy"])
def test_probability_volumes_are_scored_in_each_form(tmp_path, cases, form):
    (tmp_path / "out").mkdir()
    for case, probs in enumerate(cases[1]):
        if form == "npy":
            np.save(tmp_path / f"out/{case}.npy", np.stack([1 - probs, probs]))
        else:
            voxels = np.stack([1 - probs, probs], -1) if form == "softmax" else probs
            write(tmp_path / f"out/{case}_prob.nii.gz", voxels, dtype=np.uint8 if form == "scaled" else None)
    dice = [
        2 * (mask * (probs > 0.5)).sum() / (mask.sum() + (probs > 0.5).sum())
        for mask, probs in zip(*cases, strict=True)
    ]
    results = surefoot.score(
        tmp_path / "out", tmp_path / "masks", methods="vanilla,+temperature", guard="vanilla", out=tmp_path / "run"
    )
    assert results["dice"] == pytest.approx(np.mean(dice), abs=1e-3)
    if form == "softmax":
        assert main(["predict", str(tmp_path / "run"), str(tmp_path / "out"), "--maps", str(tmp_path / "maps")]) == 0
        found = nibabel.load(tmp_path / "maps/prediction/5_prob.nii.gz")
        assert np.array_equal(found.affine, AFFINE) and np.array_equal(found.dataobj, cases[1][5] > 0.5)


def test_masks_and_misplaced_volumes_are_refused(tmp_path, cases):
    write(tmp_path / "hard/0.nii.gz", cases[0][0].astype(np.float32))
    write(tmp_path / "flipped/0.nii.gz", cases[1][0], np.diag([-2.0, 3, 4, 1]))
    for folder, cause in (("hard", "no confidence"), ("flipped", "same grid")):
        with pytest.raises(InputError, match=cause):
            surefoot.score(tmp_path / folder, tmp_path / "masks")


def test_a_list_of_names_is_not_taken_for_boxes_and_no_case_counts_twice(tmp_path, cases):
    for case, probs in enumerate(cases[1]):
        write(tmp_path / f"out/{case}.nii.gz", probs)
    (tmp_path / "out/class_names.txt").write_text("background\nlesion\n")
    results = surefoot.score(tmp_path / "out", tmp_path / "masks", methods="vanilla", guard="vanilla")
    assert results.findings.classes == ("background", "lesion")
    write(tmp_path / "out/3_prob.nii.gz", cases[1][3])
    with pytest.raises(InputError, match="3, 3_prob are both outputs for"):
        surefoot.score(tmp_path / "out", tmp_path / "masks")
