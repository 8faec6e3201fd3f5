import json

import numpy as np
import pytest
import torch
from PIL import Image
from pixel_toys import Threshold, audit, blocks, photograph, save, write_set

from surefoot import InputError
from surefoot.data.classes import numbered
from surefoot.models.options import ModelOptions
from surefoot.tasks.segmentation.data.classes import joined, own_classes
from surefoot.tasks.segmentation.data.coco import read_masks
from surefoot.tasks.segmentation.data.legend import VOC_CLASSES
from surefoot.tasks.segmentation.loader import SegmentationLoader

VOID = -1


def opened(source, classes=None, split="test", **options):
    task_loader = SegmentationLoader(options)
    images = task_loader.open_data(source, split, True)
    names = numbered(classes) if isinstance(classes, int) else classes or own_classes(images, task_loader.options)
    return joined(images, names, task_loader.options)[0]


def one_row(root, values, dtype=np.uint8, palette=False):
    mask = np.array([values], dtype)
    save(root / "images/a.png", np.zeros(mask.shape[:2], np.uint8))
    save(root / "masks/a.png", mask, palette)
    return root


@pytest.mark.parametrize(
    ("values", "saved_as", "classes", "options", "expected"),
    [
        ([0, 1, 2, 255], {"palette": True}, 3, {}, [0, 1, 2, VOID]),
        ([0, 255, 255, 0], {}, 2, {}, [0, 1, 1, 0]),
        ([0, 255, 255, 0], {}, None, {}, [0, 1, 1, 0]),
        ([0, 255], {}, 2, {"void": 255}, [0, VOID]),
        ([0, 1, 255], {}, 2, {}, [0, 1, VOID]),
        ([False, True], {"dtype": bool}, 2, {}, [0, 1]),
        ([0, 85, 170, 255], {}, 4, {}, [0, 1, 2, 3]),
        ([0, 85, 170, 255], {}, None, {}, [0, 1, 2, 3]),
        ([0, 85, 170, 255], {}, 3, {"values": [0, 85, 170]}, [0, 1, 2, VOID]),
        ([0, 1, 3], {}, 3, {"first": 1}, [VOID, 0, 2]),
        ([0, 1, 149], {}, 150, {"first": 0}, [0, 1, 149]),
        ([0, 1, 149], {}, 150, {"first": 1}, [VOID, 0, 148]),
        ([0, 149, 255], {}, 150, {}, [0, 149, VOID]),
        ([[0, 0, 0, 0], [0, 0, 0, 255]], {}, 2, {}, [0, 1]),
        ([[255, 255, 255, 0]] * 2, {}, 2, {}, [0, 0]),
        ([[0, 0, 0, 255]] * 2, {}, 2, {}, [0, 0]),
        ([[0, 0, 0, 255], [1, 1, 1, 0]], {}, 2, {}, [0, 1]),
        ([0, 255, 299], {"dtype": np.uint16}, 300, {}, [0, 255, 299]),
        ([[0, 0, 0], [2, 2, 2], [255, 255, 255]], {}, 3, {}, [0, 2, VOID]),
        ([[0, 0, 0], [255, 0, 0]], {}, 2, {}, [0, 1]),
        ([[0, 0, 0], [192, 128, 128], [128, 128, 128], [224, 224, 192]], {}, 21, {}, [0, 15, 7, VOID]),
        ([[9, 0, 0], [0, 0, 255], [0, 0, 0]], {}, 2, {"values": ["#0000ff", "#090000"], "void": 0}, [1, 0, VOID]),
    ],
)
def test_encodings(tmp_path, values, saved_as, classes, options, expected):
    assert opened(one_row(tmp_path, values, **saved_as), classes, **options).targets[0].tolist() == [expected]


@pytest.mark.parametrize(
    ("values", "classes", "message"),
    [
        ([0, 18, 33], 19, r"a\.png holds the value 33, which is none of the 19 classes"),
        ([0, 85, 170, 255], 3, "value 85.*task.values"),
        ([0, 1, 150], 150, "task.first=1"),
        ([0, 1, 149], 150, "ADE20K.*task.first=1"),
        ([0, 255], 5, "task.void=255"),
        ([[0, 0, 0], [1, 2, 3], [9, 9, 0]], 3, "value #010203"),
        ([0, 100, 200], None, "not class numbers"),
    ],
)
def test_unclear_encodings_are_named(tmp_path, values, classes, message):
    with pytest.raises(InputError, match=message):
        opened(one_row(tmp_path, values), classes)


def test_the_encoding_is_of_the_set_and_not_of_each_mask(tmp_path):
    one_row(tmp_path, [0, 255])
    save(tmp_path / "images/b.png", np.ones((1, 2), np.uint8))
    save(tmp_path / "masks/b.png", np.array([[0, 1]], np.uint8))
    with pytest.raises(InputError, match=r"b\.png holds 1 and .*a\.png holds 255.*task.void=255"):
        opened(tmp_path, 2)
    assert opened(tmp_path, 2, void=255).targets[0].tolist() == [[0, VOID]]
    save(tmp_path / "masks/b.png", np.array([[255, 1]], np.uint8))
    assert opened(tmp_path, 2).select([0]).targets[0].tolist() == [[0, VOID]]


@pytest.mark.parametrize(
    ("images", "masks", "given"),
    [
        ("Images", "Labels", "."),
        ("imgs", "masks", "imgs"),
        ("val/images", "val/masks", "."),
        ("images/validation", "annotations/validation", "."),
        ("images/val", "masks/val", "images/val"),
        ("img_dir/val", "ann_dir/val", "."),
        ("test_images", "test_masks", "."),
        ("inner/imagesTr", "inner/labelsTr", "."),
    ],
)
def test_layouts(tmp_path, images, masks, given):
    pairs = write_set(tmp_path, [(8, 8), (4, 12)], images, masks)
    others = [
        name.replace("validation", "val").replace("val", "train").replace("test", "train") for name in (images, masks)
    ]
    if others[0] != images:
        write_set(tmp_path, [(8, 8)] * 3, *others)
        assert len(opened(tmp_path, 3, "train")) == 3
    found = opened(tmp_path / given, 3)
    assert [mask.tolist() for mask in found.targets] == [mask.tolist() for _, mask in pairs]


def test_masks_join_by_name_and_a_missing_or_misfit_one_is_named(tmp_path):
    pairs = write_set(tmp_path, [(8, 12)] * 2)
    (tmp_path / "masks/1.png").rename(tmp_path / "masks/1_Mask.PNG")
    assert opened(tmp_path, 3).targets[1].tolist() == pairs[1][1].tolist()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (12, 8)).save(tmp_path / "images/0.png", exif=exif)
    with pytest.raises(InputError, match=r"0\.png is 8×12 once turned as its EXIF says, but .* is 12×8"):
        opened(tmp_path, 3)
    (tmp_path / "masks/0.png").unlink()
    with pytest.raises(InputError, match="has no mask for 0"):
        opened(tmp_path, 3)


def test_class_folders_and_classifiers_are_left_alone(tmp_path):
    write_set(tmp_path / "classes", images="cat", masks="labels")
    write_set(tmp_path / "pairs")
    (tmp_path / "classes/annotations.json").write_text('{"task": "segmentation"}')
    own = ModelOptions(name="net.py:build")
    assert SegmentationLoader.recognises(own, None, tmp_path / "pairs")
    assert not SegmentationLoader.recognises(own, None, tmp_path / "classes")
    assert not SegmentationLoader.recognises(own, None, [(torch.zeros(3, 8, 8), 1)])
    assert not SegmentationLoader.recognises(ModelOptions(name="timm:resnet18"), None, tmp_path / "pairs")


def test_classes_join_by_name(tmp_path):
    one_row(tmp_path, [0, 1, 2])
    (tmp_path / "classes.txt").write_text("background\nliver\ntumour\n")
    assert opened(tmp_path, ("__background__", "Tumour", "kidney", "liver")).targets[0].tolist() == [[0, 3, 1]]


def test_folders_of_any_name_can_be_stated(tmp_path):
    write_set(tmp_path, images="ct", masks="drawn", noise=0)
    assert audit(Threshold(), tmp_path / "ct", {"masks": "drawn"})["miou"] == 1


def test_groups_come_from_the_names(tmp_path):
    write_set(tmp_path, [(4, 4)] * 12)
    assert len(set(opened(tmp_path, 3, groups=r"^(\d)").groups)) == 10


def test_a_dataset_of_images_and_masks():
    masks = [torch.from_numpy(blocks(seed, (12, 16))).long() for seed in range(3)]
    data = [(torch.from_numpy(photograph(mask.numpy(), noise=0)).float()[None], mask) for mask in masks]
    assert audit(Threshold(), data)["miou"] == 1


def test_real_grey_levels_are_the_class_numbers(real_data):
    folder = real_data("medseg-covid19.tar.xz") / "medseg-covid19"
    numbers, levels = opened(folder), opened(folder, masks="masks_gray")
    assert len(levels.classes) == 4
    assert all(first.equal(second) for first, second in zip(numbers.targets, levels.targets, strict=True))


def test_real_voc(real_data):
    folder = real_data("voc2012-subset.tar.xz")
    images, extra = opened(folder), opened(folder / "VOCdevkit/VOC2012/ImageSets/SegmentationAug/val.txt")
    assert (len(images), len(extra), images.classes) == (4, 10, VOC_CLASSES)
    both = set(images.ids) & set(extra.ids)
    assert len(both) == 2
    assert all(images.targets[images.ids.index(name)].equal(extra.targets[extra.ids.index(name)]) for name in both)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_coco_masks_are_those_of_pycocotools(real_data):
    api = pytest.importorskip("pycocotools.coco")
    file = real_data("coco-val2017-subset.tar.xz") / "coco/annotations/instances_val2017.json"
    oracle, (masks, legend) = api.COCO(file), read_masks(file)
    for image in list(oracle.imgs.values())[::3]:
        expected = np.zeros((image["height"], image["width"]), int)
        objects = [(oracle.annToMask(entry), entry["category_id"]) for entry in oracle.imgToAnns[image["id"]]]
        for pixels, category in sorted(objects, key=lambda pair: -int(pair[0].sum())):
            expected[pixels > 0] = category
        assert np.array_equal(np.array(legend.ids)[masks[image["file_name"]].values()], expected)


def test_coco_categories_join_by_name_or_by_id(tmp_path):
    save(tmp_path / "val/a.png", np.zeros((2, 6), np.uint8))
    squares = {category: [[x, 0, x + 2, 0, x + 2, 2, x, 2]] for category, x in ((2, 0), (5, 2))}
    content = {
        "images": [{"id": 0, "file_name": "a.png", "height": 2, "width": 6}],
        "categories": [{"id": 5, "name": "couch"}, {"id": 2, "name": "zebra"}, {"id": 6, "name": "unused"}],
        "annotations": [{"image_id": 0, "category_id": key, "segmentation": shape} for key, shape in squares.items()],
    }
    (tmp_path / "instances_val.json").write_text(json.dumps(content))
    for classes, expected in ((VOC_CLASSES, [0, 18, 0]), (4, [1, 2, 0]), (7, [2, 5, 0])):
        assert opened(tmp_path, classes).targets[0][0, ::2].tolist() == expected
    with pytest.raises(InputError, match="knows none of them"):
        opened(tmp_path, ("background", "liver"))


def test_coco_boxes_alone_are_void_and_two_files_of_a_split_are_refused(tmp_path):
    save(tmp_path / "images/a.png", np.zeros((2, 6), np.uint8))
    objects = [{"segmentation": [[0, 0, 2, 0, 2, 2, 0, 2]]}, {"bbox": [-1, 0, 5, 2]}]
    content = {
        "images": [{"id": 0, "file_name": "a.png", "height": 2, "width": 6}],
        "categories": [{"id": 1, "name": "cup"}],
        "annotations": [{"image_id": 0, "category_id": 1} | each for each in objects],
    }
    (tmp_path / "instances_val2014.json").write_text(json.dumps(content))
    assert opened(tmp_path, 2).targets[0][0].tolist() == [1, 1, VOID, VOID, 0, 0]
    (tmp_path / "instances_val2017.json").write_text(json.dumps(content))
    assert SegmentationLoader.recognises(ModelOptions(name="net.py:build"), None, tmp_path)
    with pytest.raises(InputError, match=r"val2014\.json, instances_val2017\.json.*task\.name"):
        opened(tmp_path, 2)


def test_numbered_images_are_not_channels_when_a_mask_is_missing(tmp_path):
    for name in ("images/img_0000", "images/img_0001", "masks/img_0000"):
        save(tmp_path / f"{name}.png", np.zeros((2, 2), np.uint8))
    with pytest.raises(InputError, match="no mask for img_0001"):
        opened(tmp_path, 2)


def test_the_background_is_the_class_of_that_name():
    for options, expected in (({}, 1), ({"background": 0}, 0), ({"background": "none"}, None)):
        assert SegmentationLoader(options).task(("lesion", "Background")).background == expected
