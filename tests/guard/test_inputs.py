"""A guard gives an image the same answer in every form that it takes."""

import gzip
import io

import nibabel
import numpy as np
import pytest
import torch
from detection.scenes import bars, bright_mask
from PIL import Image
from pixel_toys import Threshold, blocks, photograph, write_set
from pixel_toys import audit as audit_masks
from synthetic import colour_net, write_folders

import surefoot
from surefoot import InputError

QUICK = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    photos = write_folders(tmp_path_factory.mktemp("photos"), per_class=5)
    return surefoot.audit(colour_net(), photos, size=8, **QUICK).guard, sorted(photos.rglob("*.png"))[::4]


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    write_set(folder := tmp_path_factory.mktemp("grey"))
    return audit_masks(Threshold(), folder).guard, sorted(folder.glob("images/*"))[:3]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = bars(tmp_path_factory.mktemp("bars"), 6)
    return surefoot.audit(bright_mask, folder, classes=["bar"], **QUICK).guard, sorted(folder.glob("images/*"))[:3]


def rows(answers):
    return [{name: each for name, each in row.items() if name not in ("file", "time")} for row in answers.rows()]


def up_to_rounding(row):
    """With several threads, the last digits of a convolution depend on its input's strides and batch size."""
    return {name: pytest.approx(each, abs=1e-5) if isinstance(each, float) else each for name, each in row.items()}


def at_its_end(file):
    Image.open(file).save(buffer := io.BytesIO(), "png")
    return buffer


@pytest.mark.parametrize("task", ["classifier", "segmenter", "detector"])
def test_every_form_of_an_image_gets_its_files_answer(task, request):
    guard, files = request.getfixturevalue(task)
    expected, arrays = rows(guard(files)), [np.asarray(Image.open(file)) for file in files]
    last = np.stack([np.atleast_3d(each) for each in arrays])
    forms = [[file.read_bytes() for file in files], [memoryview(file.read_bytes()) for file in files]]
    forms += [list(map(at_its_end, files)), arrays, last, torch.tensor(last), np.moveaxis(last, -1, 1)]
    forms += [last[..., ::-1].copy()[..., ::-1]]  # as from OpenCV, with the colours put right
    for form in forms:
        assert rows(guard(form)) == list(map(up_to_rounding, expected))
    assert rows(guard(arrays[0])) == rows(guard(files[0].read_bytes())) == rows(guard(files[0]))


def test_an_open_file_is_read_at_once_and_keeps_its_name(classifier):
    guard, files = classifier
    with files[0].open("rb") as file:
        parts = guard.stream([file, b"no image", b""])
    answers = type(first := next(parts)).joined([first, *parts])
    assert answers.file == [str(files[0]), "1", "2"] and answers.reason[1:] == ["unreadable"] * 2
    with pytest.raises(InputError, match="Input 0 is not an image"):
        guard(b"no image")


def test_what_is_no_binary_file_is_refused(classifier):
    class Upload:
        async def read(self): ...

    closed = io.BytesIO()
    closed.close()
    for given, cause in ((io.StringIO("a"), "open as text"), (closed, "closed file"), (Upload(), "await")):
        with pytest.raises(InputError, match=cause):
            classifier[0](given)


def test_channels_are_found_by_their_number_or_else_asked_about(classifier):
    guard, _ = classifier
    first = torch.randint(256, (3, 9, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert rows(guard(first.numpy())) == rows(guard(first.permute(1, 2, 0))) == rows(guard(first))
    either = first[..., :3]
    assert rows(guard(either)) == rows(guard(Image.fromarray(either.permute(1, 2, 0).numpy())))
    with pytest.raises(InputError, match="could come before its height and width or after"):
        guard(either.numpy())
    for shape in ((9, 9, 9), (2, 9, 3, 9), (5, 10), (0, 9, 3), (27,)):
        with pytest.raises(InputError, match="has the shape"):
            guard(np.zeros(shape, np.float32))


def test_a_volumes_bytes_are_read_as_its_file_is(tmp_path):
    for number in range(4):
        mask = blocks(number, (8, 12, 16))
        for folder, voxels in (("images", photograph(mask, number)), ("masks", mask)):
            (tmp_path / folder).mkdir(exist_ok=True)
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / folder / f"{number}.nii.gz")
    guard, file = audit_masks(Threshold(dimensions=3), tmp_path).guard, tmp_path / "images" / "0.nii.gz"
    answers = guard([file, file.read_bytes(), gzip.decompress(file.read_bytes()), b"NRRD0004\n"])
    assert torch.equal(answers.mask[0], answers.mask[1]) and torch.equal(answers.mask[0], answers.mask[2])
    assert answers.errors[3].startswith("Input 3 cannot be read as NIfTI") and "volume.nii" not in answers.errors[3]
