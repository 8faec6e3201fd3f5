import contextlib
import gzip
import io
import json
import pickle
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import datasets

import surefoot
from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.data.decode import prepare
from surefoot.data.sources import open_images

DEMO = Path(surefoot.__file__).parent / "demo_data"


def png(shade):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), shade).save(buffer, "PNG")
    return buffer.getvalue()


def tree(root, *names):
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(shade))
    return root


def shades(images):
    return [int(prepare(images.images[position], Preprocess())[0, 0, 0]) for position in range(len(images))]


def write_shard(path, values, names=("a", "b", "c"), **columns):
    table = pa.table({"image": [{"bytes": png(v), "path": None} for v in values], "label": [v % 3 for v in values]})
    for name, column in columns.items():
        table = table.append_column(name, [column])
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=4)
    return path


def write_idx(folder):
    (folder / "t10k-images.idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 3, 2, 2) + bytes(range(12)))
    (folder / "t10k-labels.idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 0x801, 3) + b"\2\0\1"))
    return folder / "t10k-images.idx3-ubyte"


def test_class_folders_without_the_clutter(tmp_path):
    clutter = [".DS_Store", "bee/Thumbs.db", "bee/._a.png", "__MACOSX/bee/a.png", ".ipynb_checkpoints/a.png"]
    tree(tmp_path, "bee/a b.PNG", "bee/deep/e\u0301.png", "cow/a.JPG", *clutter)
    (tmp_path / "cow" / "loop").symlink_to(tmp_path)
    images = open_images(tmp_path)
    assert images.ids == ["bee/a b.PNG", "bee/deep/é.png", "cow/a.JPG"]
    assert (images.classes, images.targets.tolist()) == (("bee", "cow"), [0, 0, 1])
    assert shades(pickle.loads(pickle.dumps(images))) == [0, 1, 2]


def test_folder_10_is_class_10(tmp_path):
    images = open_images(tree(tmp_path, *(f"{number}/a.png" for number in range(11))))
    assert images.classes is None
    assert images.targets.tolist() == shades(images) == [0, 1, 10, *range(2, 10)]


def test_split_folders_are_not_classes(tmp_path):
    tree(tmp_path, "set/Train/a/1.png", "set/Train/b/1.png", "set/val/a/1.png", "set/val/b/1.png")
    assert shades(open_images(tmp_path, "train")) == [0, 1]
    assert shades(open_images(tmp_path, "test")) == [2, 3]
    shutil.rmtree(tmp_path / "set" / "val")
    with pytest.raises(InputError, match="no test split"):
        open_images(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    images = open_images(tree(tmp_path, "bus/1.png", "test_tube/1.png", "train/1.png"))
    assert images.classes == ("bus", "test_tube", "train")


def test_a_flat_folder_has_no_labels(tmp_path):
    images = open_images(tree(tmp_path, "1.png", "more/2.png"), labelled=False)
    assert (images.ids, images.targets) == (["1.png", "more/2.png"], None)
    with pytest.raises(InputError, match=r"no label: 1\.png"):
        open_images(tmp_path)


def test_the_key_follows_the_content_and_not_the_place(tmp_path):
    here, there = (tree(tmp_path / name, "a/1.png", "b/1.png") for name in ("here", "there"))
    assert open_images(here).key == open_images(there).key
    (there / "a/1.png").write_bytes(png(9))
    assert open_images(here).key != open_images(there).key


def test_every_unreadable_image_is_named_at_once(tmp_path):
    tree(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "a/cut.png").write_bytes(png(1)[:-20])
    (tmp_path / "b/phone.HEIC").write_bytes(b"\0" * 50)
    with pytest.raises(InputError, match=r"(?s)cut\.png.*phone\.HEIC"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "file,label,patient\nx/1.png,dog,07\nx/2.png,cat,7\n",
        "\ufeffStudy;;;\r\n;;;\r\n;Patient ID;Class;Image Path\r\n0;07;dog;x\\1.png\r\n;;;\r\n1;7; cat ;./x/2.png\r\n",
        "id\tphoto\tdiagnosis\tsubject\tlabel\n1\tx/1.png\t-\t07\tdog\n2\tx/2.png\t-\t7\tcat\n",
    ],
)
def test_manifests(tmp_path, text):
    (tree(tmp_path, "x/1.png", "x/2.png") / "list.csv").write_bytes(text.encode())
    images = open_images(tmp_path / "list.csv")
    assert (images.ids, images.groups, shades(images)) == (["x/1.png", "x/2.png"], ["07", "7"], [0, 1])
    assert (images.classes, images.targets.tolist()) == (("cat", "dog"), [1, 0])


def test_manifests_without_a_header_or_with_splits(tmp_path):
    manifest = tree(tmp_path, "1.png", "2.png") / "labels.csv"
    manifest.write_text("1.png,10\n2.png,2\n")
    assert (open_images(tmp_path).classes, open_images(tmp_path).targets.tolist()) == (None, [10, 2])
    manifest.write_text("file,label,split\n1.png,0,train\n2.png,1,test\n")
    assert (open_images(manifest, "train").ids, open_images(manifest).ids) == (["1.png"], ["2.png"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.png,a\n./1.png,b", "row 2: file 1.png comes twice"),
        ("1.png,", "row 1: label is empty"),
        ("9.png,a", "9.png"),
    ],
)
def test_bad_manifests(tmp_path, rows, message):
    (tree(tmp_path, "1.png") / "list.csv").write_text(f"file,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        open_images(tmp_path / "list.csv")


def test_parquet_shards_are_read_from_threads(tmp_path):
    write_shard(tmp_path / "train-00000-of-00001.parquet", [200])
    write_shard(tmp_path / "test-00000-of-00002.parquet", range(30), patient=[1] * 30)
    write_shard(tmp_path / "test-00001-of-00002.parquet", range(30, 50), patient=[2] * 20)
    images = pickle.loads(pickle.dumps(open_images(tmp_path)))
    assert (images.classes, images.targets.tolist()) == (("a", "b", "c"), [value % 3 for value in range(50)])
    assert images.groups == ["1"] * 30 + ["2"] * 20
    with ThreadPoolExecutor(3) as pool:
        strided = list(pool.map(lambda start: shades(images.select(range(start, 50, 3))), range(3)))
    assert strided == [list(range(start, 50, 3)) for start in range(3)]
    assert shades(open_images(tmp_path, "train")) == [200]


def test_shards_of_different_sets_are_refused(tmp_path):
    write_shard(tmp_path / "one.parquet", [1])
    write_shard(tmp_path / "two.parquet", [1], names=("x", "y", "z"))
    with pytest.raises(InputError, match="differ in their classes"):
        open_images(tmp_path)


def test_idx(tmp_path):
    images = open_images(write_idx(tmp_path))
    assert torch.equal(images.images, torch.arange(12, dtype=torch.uint8).view(3, 1, 2, 2))
    assert (images.targets.tolist(), images.classes, len(set(images.digests))) == ([2, 0, 1], None, 3)
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    assert open_images(tmp_path).classes == ("a", "b", "c")


def test_the_demo_data_is_what_torchvision_reads(tmp_path):
    images = open_images(DEMO)
    unpacked = tmp_path / "images"
    unpacked.write_bytes(gzip.decompress((DEMO / "t10k-images-idx3-ubyte.gz").read_bytes()))
    assert torch.equal(images.images[:, 0], datasets.mnist.read_image_file(str(unpacked)))
    assert (len(images), len(open_images(DEMO, "train")), images.classes[9]) == (2500, 8000, "Ankle boot")


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)


@pytest.mark.parametrize(("name", "labels"), [("test_batch.bin", [[1], [0]]), ("test.bin", [[7, 1], [7, 0]])])
def test_binary_cifar(tmp_path, name, labels):
    np.hstack([np.uint8(labels), PIXELS]).tofile(tmp_path / name)
    images = open_images(tmp_path)
    assert images.targets.tolist() == [1, 0]
    assert torch.equal(images.images, torch.from_numpy(PIXELS).view(2, 3, 32, 32))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_cifar(tmp_path, protocol):
    folder = tmp_path / "cifar-100-python"
    folder.mkdir()
    (folder / "train").write_bytes(pickle.dumps({b"data": PIXELS, b"fine_labels": [1, 0]}, protocol))
    (folder / "meta").write_bytes(pickle.dumps({b"fine_label_names": [b"apple", b"bear"]}, protocol))
    images = open_images(tmp_path, "train")
    assert (images.targets.tolist(), images.classes) == ([1, 0], ("apple", "bear"))
    assert torch.equal(images.images, torch.from_numpy(PIXELS).view(2, 3, 32, 32))


def test_pickled_code_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Touch()}))
    with pytest.raises(InputError, match="never run"):
        open_images(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_traffic_signs(tmp_path):
    training = [f"Final_Training/Images/{name}.ppm" for name in ("00000/00001_00000", "00000/00001_00001")]
    tree(tmp_path, *training, "Final_Training/Images/00012/00001_00000.ppm", "Final_Test/Images/00004.ppm")
    (tmp_path / "Final_Training/Images/00000/GT-00000.csv").touch()
    (tmp_path / "GT-final_test.csv").write_text("Filename;Width;ClassId\n00003.ppm;30;5\n00004.ppm;30;12\n")
    train = open_images(tmp_path, "train")
    assert (train.targets.tolist(), train.groups) == ([0, 0, 12], ["00000/00001", "00000/00001", "00012/00001"])
    assert open_images(tmp_path).targets.tolist() == [12]


def test_real_sets(real_data):
    belgian = open_images(real_data("belgiumtsc-subset.tar.xz"))
    assert (len(belgian), int(belgian.targets.max())) == (993, 61)
    cifar = open_images(real_data("cifar10-test.parquet"))
    assert (cifar.targets.bincount().tolist(), cifar.classes[3]) == ([1000] * 10, "cat")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["image", "manifest", "parquet", "idx", "cifar"])
def test_a_damaged_file_gives_a_set_or_an_input_error(tmp_path, format):
    tree(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "list.csv").write_text("file,label,patient\na/1.png,a,1\nb/1.png,b,2\n")
    (tmp_path / "test_batch").write_bytes(pickle.dumps({"labels": [1], "data": PIXELS[:1]}, 4))
    file = {
        "image": tmp_path / "a/1.png",
        "manifest": tmp_path / "list.csv",
        "parquet": write_shard(tmp_path / "set.parquet", range(6)),
        "idx": write_idx(tmp_path),
        "cifar": tmp_path / "test_batch",
    }[format]
    whole, rng, read = file.read_bytes(), random.Random(0), 0
    for trial in range(150):
        at = rng.randrange(len(whole))
        file.write_bytes(whole[:at] + rng.randbytes(1) + (whole[at + 1 :] if trial % 4 else b"") if trial else whole)
        with contextlib.suppress(InputError):
            images = open_images(file, labelled=format != "image")
            assert len(shades(images)) == len(images.digests) == len(set(images.ids))
            read += 1
    assert 0 < read < 150
