"""Files as people save them give what clean ones do."""

import json
import math
from unicodedata import normalize

import numpy as np
import pytest
import torch
from detection.scenes import results_of, voc_xml
from files.samples import (
    IMAGE,
    LINE,
    MASK,
    PAIRS,
    PIXELS,
    SAMPLES,
    SCORES,
    XML,
    YAML,
    YOLO,
    boxes,
    coco,
    encoded,
    masks,
    saved_boxes,
    saved_scores,
    write,
)
from PIL import ExifTags, Image

import surefoot
from surefoot import InputError
from surefoot.data.classes import read_class_names
from surefoot.tasks.detection.data.sources import open_set
from surefoot.tasks.segmentation.data.sources import open_labelled
from surefoot.tasks.segmentation.data.volumes import write_like
from surefoot.tasks.segmentation.options import SegmentationOptions

APART = normalize("NFD", "café 1")
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6


def from_windows(content):
    if isinstance(content, bytes):
        return content
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    return "\ufeff" + f"{text}\n\n".replace("\n", "\r\n")


@pytest.mark.parametrize("sample", SAMPLES)
def test_marks_line_ends_and_clutter_change_nothing(tmp_path, sample):
    read, files = SAMPLES[sample]
    root = write(tmp_path / "my données", {name: from_windows(content) for name, content in files.items()})
    for file in list(root.rglob("*.*")):
        write(file.parent, dict.fromkeys([".DS_Store", "Thumbs.db", f"._{file.name}", f"__MACOSX/{file.name}"], b"\0"))
    messy, clean = read(root), read(write(tmp_path / "clean", files))
    assert messy == clean or (sample == "study" and messy.training == clean.training)


@pytest.mark.parametrize(
    ("sample", "files"),
    [
        ("manifest", {"Labels.CSV": "Scans\n\n;Label;FILE\n0;cat;café 1.PNG\n", f"{APART}.PNG": IMAGE}),
        ("truth", SCORES | {"truth.csv": ",diagnosis\n0,cat\n1,dog\n"}),
        ("truth", SCORES | {"truth.csv": ",0\n0,0\n1,1\n"}),
        ("truth", SCORES | {"truth.csv": "b.png 1\na.png 0\n"}),
        ("truth", {"outputs.csv": "9.0e-01 1.0e-01\n2.0e-01 8.0e-01\n", "truth.csv": "0.0e+00\n1.0e+00\n"}),
        ("truth", {"outputs.csv": "id,cat,dog\n1.2,0.9,0.1\n1.3,0.2,0.8\n", "truth.csv": "id,y\n1.3.png,1\n1.2.png,0"}),
        ("yolo", YOLO | {"labels/a.txt": "0 0,5 0,5 0,25 0,5\n"}),
        ("yolo", YOLO | {"labels/a.txt": "0, 0.5, 0.5, 0.25, 0.5\n0;0,5;0,5;0,25;0,5\n0,0.5,0.5,0.25,0.5"}),
        ("yolo", YOLO | {"data.yaml": YAML + "kpt_shape: [2, 2]\n", "labels/a.txt": LINE[:-1] + " 0.1 0.1 0.9 0.9"}),
        (
            "yolo",
            {"data.yaml": YAML.replace("images", ".\\Images"), f"Images/{APART}.PNG": IMAGE, "Labels/café 1.TXT": LINE},
        ),
        ("yolo", {"a.png": IMAGE, "a.txt": LINE, "classes.txt": "cat\ndog"}),
        ("yolo", {"data.yaml": YAML, "images/a.png": IMAGE, "images/a.txt": LINE}),
        (
            "voc boxes",
            {f"annotations/{APART}.XML": XML, "Images/café 1.PNG": IMAGE, "ImageSets/Main/val.txt": "café 1"},
        ),
        ("voc boxes", SAMPLES["voc boxes"][1] | {"ImageSets/Main/val.txt": "a  -1", "ImageSets/Main/test.txt": "z"}),
        ("coco boxes", {"val/_annotations.coco.json": coco(iscrowd="0", image_id=0.0), "val/0.png": IMAGE}),
        ("coco boxes", {"Annotations/Val.JSON": coco(name="C:\\set\\café 1.png"), f"data/{APART}.png": IMAGE}),
        ("coco polygons", {"Annotations/Val.JSON": coco(name="C:\\set\\café 1.png"), f"data/{APART}.png": IMAGE}),
        ("coco polygons", {"instances.json": coco(image_id="0", category_id="1"), "0.png": IMAGE}),
        (
            "voc masks",
            {
                "JPEGImages/a b.1.PNG": IMAGE,
                "SegmentationClass/a b.1.PNG": MASK,
                "ImageSets/Segmentation/val.txt": "a b.1",
            },
        ),
    ],
)
def test_other_spellings_of_the_same_set(tmp_path, sample, files):
    read, clean = SAMPLES[sample]
    assert read(write(tmp_path / "other", files)) == read(write(tmp_path / "clean", clean))


def test_a_class_called_no_is_not_a_row_number(tmp_path):
    files = {"outputs.csv": "No.,yes,no\n1,90,10\n2,20,80\n", "truth.csv": "yes\nno\n"}
    logits, labels = saved_scores(write(tmp_path, files))
    assert (logits[0][1], labels) == (pytest.approx([math.log(0.2), math.log(0.8)]), [0, 1])


def test_a_second_file_may_order_and_spell_its_columns_otherwise(tmp_path):
    rng = np.random.default_rng(0)

    def table(logits, names, order):
        rows = [
            f"{names[row.argmax() * (at % 4 > 0)]},{','.join(map(str, row[order]))}" for at, row in enumerate(logits)
        ]
        return "\n".join(["label," + ",".join(f"logit_{names[at]}" for at in order), *rows])

    test, held = rng.normal(0, 4, (2, 80, 3))
    files = {"test.csv": table(test, "abc", [0, 1, 2]), "same.csv": table(held, "abc", [0, 1, 2])}
    write(tmp_path, files | {"other.csv": table(held, "ABC", [1, 2, 0])})
    same, other = (
        surefoot.score(tmp_path / "test.csv", validation=tmp_path / name, methods="vanilla+temperature")
        for name in ("same.csv", "other.csv")
    )
    assert same.estimate("nll", "vanilla+temperature") == other.estimate("nll", "vanilla+temperature")


@pytest.mark.parametrize(
    ("mode", "form"),
    [("RGBA", "PNG"), ("CMYK", "JPEG"), ("I;16", "PNG"), ("L", "JPEG"), ("L", "TIFF"), ("RGB", "WEBP")],
)
def test_boxes_and_masks_fit_a_turned_image_of_any_mode(tmp_path, mode, form):
    name, turned = f"a.{form}", encoded(Image.fromarray(PIXELS.T).convert(mode), form, exif=TURNED)
    assert boxes(write(tmp_path / "boxes", {name: turned, "a.xml": XML}))[2] == (8, 6)
    assert masks(write(tmp_path / "masks", {f"images/{name}": turned, "masks/a.png": MASK}))[2][:2] == (6, 8)
    with pytest.raises(InputError, match="8×6 once turned"):
        boxes(write(tmp_path / "boxes", {"a.xml": voc_xml([], (6, 8))}))


def test_ultralytics_counts_the_categories_of_its_results_from_1(tmp_path):
    def classes(*categories):
        found = results_of(("a", category, [1, 1, 4, 3], 0.9) for category in categories)
        files = {f"truth/{name}": content for name, content in YOLO.items()} | {"found.json": found}
        return [row[4] for row in saved_boxes(write(tmp_path, files))[0]]

    assert classes(0, 1) == classes(1, 2) == [0, 1]
    with pytest.raises(InputError, match="unclear whether it counts from 0 or 1"):
        classes(1)


def test_class_names_may_be_yolos_yaml(tmp_path):
    assert read_class_names(write(tmp_path, {"data.yaml": "nc: 2\nnames: [no, 1.0]"}) / "data.yaml") == ("no", "1.0")


def test_what_cannot_be_read_is_named_on_opening(tmp_path):
    stack = encoded(form="TIFF", save_all=True, append_images=[Image.fromarray(PIXELS)])
    with pytest.raises(InputError, match=r"a\.tif .*stack of pages"):
        masks(write(tmp_path / "stack", {"images/a.png": IMAGE, "masks/a.tif": stack}))
    for name in PAIRS:
        with pytest.raises(InputError, match=name):
            open_labelled(write(tmp_path / "pairs", PAIRS | {name: IMAGE[:50]}), "test", SegmentationOptions())
    with pytest.raises(InputError, match=r"missing .*b\.jpg"):
        files = {"data.yaml": YAML.replace("images", "val.txt"), "val.txt": "images/a.png\nimages/b.jpg"}
        open_set(write(tmp_path / "listed", YOLO | files), "test", True)


def test_volumes_are_checked_on_opening_and_a_map_fits_one_with_channels(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    affine, voxels = np.diag([2.0, -1, 3, 1]), np.ones((2, 3, 4, 2), np.float32)
    volume, mask = (nibabel.Nifti1Image(each, affine).to_bytes() for each in (voxels, voxels[..., 0]))
    write(tmp_path, {"images/a.NII": volume, "masks/a.nii": mask})
    assert open_labelled(tmp_path, "test", SegmentationOptions()).images[0].shape == (2, 4, 3, 2)
    write_like(tmp_path / "map.nii", torch.ones(4, 3, 2).numpy(), tmp_path / "images/a.NII")
    written = nibabel.load(tmp_path / "map.nii")
    assert written.shape == (2, 3, 4) and (written.affine == affine).all()
    with pytest.raises(InputError, match=r"a\.NII cannot be read"):
        open_labelled(write(tmp_path, {"images/a.NII": volume[:-8]}), "test", SegmentationOptions())
