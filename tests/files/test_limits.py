"""A file past a limit is refused from its header or outline, and one within it is read."""

import struct
import zlib

import numpy as np
import pytest
from files.samples import IMAGE, PAIRS, SAMPLES, boxes, coco, encoded, labels, masks, saved_masks, write

from surefoot import InputError
from surefoot.data import archives, documents
from surefoot.data.limits import MAX_CLASSES, MAX_NESTING
from surefoot.data.saved.outputs import read_outputs

NESTED = {
    documents.read_json: lambda depth: "[" * depth + "]" * depth,
    documents.read_yaml: lambda depth: "- " * depth + "a",
    documents.read_toml: lambda depth: "a = " + "[" * depth + "]" * depth,
    documents.read_xml: lambda depth: "<a>" * depth + "</a>" * depth,
}


@pytest.mark.parametrize("read", NESTED)
def test_nesting(tmp_path, read):
    file = tmp_path / "document"
    file.write_text(NESTED[read](MAX_NESTING - 1))
    assert read(file) is not None
    for depth in (MAX_NESTING + 2, 20_000):
        file.write_text(NESTED[read](depth))
        with pytest.raises(InputError, match=f"document .*more than {MAX_NESTING} levels"):
            read(file)


def test_entities_and_aliases_never_expand(tmp_path):
    xml = '<!DOCTYPE annotation [<!ENTITY a "cat">]><annotation><object><name>&a;</name></object></annotation>'
    with pytest.raises(InputError, match=r"a\.xml .*defines entities"):
        boxes(write(tmp_path / "voc", {"a.xml": xml}))
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
    with pytest.raises(InputError, match=r"data\.yaml .*more than 1,000,000 values"):
        boxes(write(tmp_path / "yolo", {"data.yaml": f"a0: &a0 x\n{levels}names: [cat]\nval: *a12"}))


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + IMAGE[24:29]
    return IMAGE[:12] + header + struct.pack(">I", zlib.crc32(header)) + IMAGE[33:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("read", "files", "message"),
    [
        (labels, {"cat/a.png": claiming(14_000, 12_500)}, "more than 170,000,000 pixels"),
        (labels, {"cat/a.png": encoded(np.zeros((1, 2001), np.uint8))}, "over 2,000 times"),
        (masks, PAIRS | {"masks/a.png": claiming(10**5, 10**5)}, "more than 170,000,000 pixels"),
        (masks, PAIRS | {"classes.txt": "a\n" * (MAX_CLASSES + 1)}, "100,001 class names"),
        (masks, {"instances.json": coco([[0, 0, 1e9, 0, 5, 5]]), "0.png": IMAGE}, "far outside"),
        (boxes, {"instances.json": coco() | {"categories": [0] * (MAX_CLASSES + 1)}}, "100,001 categories"),
        (labels, {"a-images-idx3-ubyte": struct.pack(">4I", 0x803, 10**6, 1000, 1000)}, "claims 1,000,000,000,000"),
    ],
)
def test_sizes(tmp_path, read, files, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, files))


def test_voxels(tmp_path):
    header = pytest.importorskip("nibabel").Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    with pytest.raises(InputError, match="at most 1,073,741,824"):
        masks(write(tmp_path, dict.fromkeys(("images/a.nii", "masks/a.nii"), header.binaryblock + bytes(4))))


def test_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100)
    write(tmp_path, SAMPLES["saved masks"][1])
    for read, path in ((saved_masks, tmp_path), (read_outputs, tmp_path / "found/a.npz")):
        with pytest.raises(InputError, match=r"a\.npz unpacks to \d+ bytes"):
            read(path)
