"""The forms that the NIfTI standard allows, against nibabel's reading of them."""

import json

import nibabel
import numpy as np
import pytest
from nibabel import Nifti1Image as Volume

import surefoot
from surefoot import InputError
from surefoot.tasks.segmentation.data.sources import open_labelled, open_unlabelled
from surefoot.tasks.segmentation.data.volumes import write_like
from surefoot.tasks.segmentation.options import SegmentationOptions

PLACED = np.array([[-2, 0, 0, 30], [0, 2, 0, -9], [0, 0, 3, 4], [0, 0, 0, 1.0]])
MASK = np.random.default_rng(0).integers(0, 3, (5, 6, 7)).astype(np.int16)
IMAGE = np.random.default_rng(0).normal(size=MASK.shape).astype(np.float32)


def with_forms(voxels, qform, sform):
    volume = Volume(voxels, None)
    volume.set_qform(qform, 1)
    volume.set_sform(sform, 0 if sform is None else 4)
    volume.header.set_xyzt_units("mm")
    return volume


def big_endian(voxels):
    return Volume(voxels, PLACED, nibabel.Nifti1Header(endianness=">"), dtype=voxels.dtype)


def opened(root, image, mask, suffix=".nii"):
    for folder, volume in (("images", image), ("masks", mask)):
        (root / folder).mkdir()
        volume.to_filename(root / folder / f"a{suffix}")
    return open_labelled(root, "test", SegmentationOptions())


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (Volume(IMAGE, PLACED, dtype=np.int16), Volume(MASK.astype(float), PLACED, dtype=np.uint8)),  # scl_slope
        (big_endian(IMAGE), big_endian(MASK)),
        (nibabel.Nifti2Image(IMAGE, PLACED), nibabel.Nifti2Image(MASK, PLACED)),
        (Volume(IMAGE[..., None, None] * [1.0, 2], PLACED), Volume(MASK[..., None], PLACED)),
        (with_forms(IMAGE, PLACED, np.diag([2.0, -2, 3, 1])), with_forms(MASK, PLACED, None)),
        (Volume(IMAGE, abs(PLACED)), Volume(MASK, None)),
        (Volume(IMAGE, abs(PLACED)), Volume(MASK, np.eye(4))),
    ],
)
def test_each_form_is_read_and_its_maps_lie_over_the_mask(tmp_path, image, mask):
    images = opened(tmp_path, image, mask)
    assert np.allclose(images.images[0][0].numpy().T, IMAGE, atol=1e-3)
    assert np.array_equal(images.targets.keys[0].values().T, MASK)
    write_like(tmp_path / "map.nii", IMAGE.T, tmp_path / "masks/a.nii")
    written, source = nibabel.load(tmp_path / "map.nii"), nibabel.load(tmp_path / "masks/a.nii")
    assert np.array_equal(written.get_fdata(), IMAGE) and type(written) is type(source)
    assert np.allclose(written.affine, source.affine) and np.allclose(written.get_qform(), source.get_qform())
    assert all(written.header[key] == source.header[key] for key in ("qform_code", "sform_code", "xyzt_units"))


@pytest.mark.parametrize(
    ("image", "mask", "suffix", "message"),
    [
        (Volume(IMAGE, PLACED), Volume(MASK, PLACED * [2, 2, 1, 1]), ".nii", "2×2×3.*4×4×3.*same grid"),
        (Volume(IMAGE, PLACED), Volume(MASK, PLACED + 9 * np.eye(4, k=3)), ".nii", "from 30, .*from 39, .*same grid"),
        (Volume(IMAGE, PLACED), Volume(MASK, np.eye(4)), ".nii", "LAS.*RAS"),
        (Volume(IMAGE, PLACED), Volume(MASK / 3, PLACED, dtype=np.uint8), ".nii", "no class"),
        (Volume(np.zeros(MASK.shape, [(band, "u1") for band in "RGB"]), PLACED), Volume(MASK, PLACED), ".nii", "RGB"),
        (nibabel.Nifti1Pair(IMAGE, PLACED), nibabel.Nifti1Pair(MASK, PLACED), ".img", r"a\.hdr.*Convert"),
    ],
)
def test_misfits_are_named(tmp_path, image, mask, suffix, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, image, mask, suffix)


@pytest.mark.parametrize(
    ("size", "sides", "in_mask"),
    [((512, 4, 4), [0.703125, 0.703125, 1], [0.7, 0.7, 1]), ((8, 8, 1), [0.5, 0.5, 0.5], [0.5, 0.5, 5])],
)
def test_a_rounded_affine_or_a_lone_slices_thickness_is_no_misfit(tmp_path, size, sides, in_mask):
    image, mask = (Volume(np.zeros(size, np.uint8), np.diag([*each, 1])) for each in (sides, in_mask))
    assert len(opened(tmp_path, image, mask)) == 1


def test_channels_must_point_the_same_way_even_without_a_mask(tmp_path):
    for channel, affine in enumerate((PLACED, abs(PLACED))):
        Volume(IMAGE, affine).to_filename(tmp_path / f"a_{channel:04}.nii")
    with pytest.raises(InputError, match="same grid"):
        open_unlabelled(tmp_path, "test")


def test_nnunets_reorienting_readers_leave_its_probabilities_turned(tmp_path):
    described = {"labels": {"background": 0, "a": 1, "b": 2}, "overwrite_image_reader_writer": "NibabelIOWithReorient"}
    for folder in ("outputs", "labels"):
        (tmp_path / folder).mkdir()
    (tmp_path / "outputs/dataset.json").write_text(json.dumps(described))
    np.savez(tmp_path / "outputs/a.npz", probabilities=0.1 + 0.7 * np.eye(3)[MASK].T)
    Volume(MASK, abs(PLACED)).to_filename(tmp_path / "labels/a.nii")
    assert surefoot.score(tmp_path / "outputs", tmp_path / "labels", methods="vanilla")["dice"] == 1
    Volume(MASK[::-1], PLACED).to_filename(tmp_path / "labels/a.nii")
    with pytest.raises(InputError, match="RAS"):
        surefoot.score(tmp_path / "outputs", tmp_path / "labels")
