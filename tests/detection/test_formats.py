import pytest
import torch
from detection.scenes import random_scene, results_of, scored, squares, truth_of, values, voc_xml, written
from PIL import ExifTags, Image

import surefoot
from surefoot.core.errors import InputError
from surefoot.tasks.detection.data.sources import open_set, read_truth

BOX = [10, 10, 20, 20]


def blank(path, size=(64, 48), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (len(str(path)) % 256, ord(path.stem[-1]), 0)).save(path, **options)


def test_voc_parts_difficult_objects_and_first_pixel(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    objects = [("person", (1, 1, 10, 10), part), ("Person ", (21, 21, 30, 30), "<difficult>1</difficult>")]
    written(tmp_path / "Annotations/a.xml", voc_xml(objects))
    truth = read_truth(tmp_path, "test")
    assert truth.classes == ("person",)
    assert truth.objects[0].table.tolist() == [[0, 0, 10, 10, 0, 0], [20, 20, 30, 30, 0, 1]]
    written(tmp_path / "Annotations/b.xml", voc_xml([("person", (0, 5, 10, 10))]))
    assert read_truth(tmp_path, "test").objects[0].table[0, :4].tolist() == [1, 1, 10, 10]


def test_real_sets(real_data):
    voc = read_truth(real_data("voc2012-subset.tar.xz") / "VOCdevkit/VOC2012/Annotations", "test")
    kinds = torch.cat([each.table[:, 5] for each in voc.objects])
    assert (len(voc.classes), len(kinds), int(kinds.sum())) == (20, 620, 101)
    bccd = real_data("bccd.tar.xz")
    assert [len(read_truth(bccd, split).names) for split in ("train", "val", "test")] == [205, 87, 72]
    coco = open_set(real_data("coco-val2017-subset.tar.xz") / "coco", "test", True)
    assert (len(coco), len(coco.classes), sum(len(each.table) for each in coco.targets)) == (105, 80, 1106)


def test_an_exif_turn_that_clashes_with_the_annotated_size(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    blank(tmp_path / "a.jpg", (60, 20), exif=exif)
    written(tmp_path / "a.xml", voc_xml([("cat", (1, 1, 9, 9))], (20, 60)))
    assert open_set(tmp_path, "test", True).targets[0].size == (20, 60)
    written(tmp_path / "a.xml", voc_xml([("cat", (1, 1, 9, 9))], (60, 20)))
    with pytest.raises(InputError, match=r"a\.jpg is 20×60 .*EXIF.* annotated as 60×20"):
        open_set(tmp_path, "test", True)


@pytest.fixture
def yolo(tmp_path):
    home = tmp_path / "set"
    written(home / "data.yaml", "path: /elsewhere\ntrain: images/train\nval: images/val\nnames:\n  0: no\n  1: cat\n")
    for name in "abc":
        blank(home / f"images/val/{name}.jpg")
    written(home / "labels/val/a.txt", "1 0.5 0.5 0.25 0.5\n\n")
    written(home / "labels/val/b.txt", "0 0.25 0.25 0.75 0.25 0.5 0.75\r\n")
    return home


@pytest.mark.parametrize("entry", ["data.yaml", ".", "images/val", "labels/val"])
def test_yolo_by_any_of_its_paths(yolo, entry):
    images = open_set(yolo / entry, "test", True)
    assert images.classes == ("no", "cat")
    assert [each.table[:, :5].tolist() for each in images.targets] == [[[24, 12, 40, 36, 1]], [[16, 12, 48, 36, 0]], []]


@pytest.mark.parametrize(
    ("path", "file"), [("datasets/set", "configs/a.yaml"), ("set", "configs/a.yaml"), ("set", "a.yaml")]
)
def test_a_relative_path_is_found_where_ultralytics_finds_it(yolo, tmp_path, monkeypatch, path, file):
    """The images beside the file are those of another set."""
    (tmp_path / "datasets").mkdir()
    yolo.rename(tmp_path / "datasets/set")
    file = written(tmp_path / file, f"path: {path}\nval: images/val\ntest:\nnames: [dog, cat]\n")
    blank(file.parent / "images/val/other.jpg")
    monkeypatch.chdir(tmp_path)
    assert list(open_set(file, "test", True).ids) == ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize("start", [".", "set"])
def test_a_list_of_images_starts_beside_itself_or_in_the_working_folder(yolo, tmp_path, monkeypatch, start):
    written(yolo / "val.txt", f"{start}/images/val/a.jpg\n{start}/images/val/c.jpg\n")
    written(yolo / "data.yaml", "val: val.txt\nnames: [dog, cat]\n")
    monkeypatch.chdir(tmp_path)
    assert [len(each.table) for each in open_set(yolo / "data.yaml", "test", True).targets] == [1, 0]


def test_a_test_split_without_labels_points_to_val(yolo):
    blank(yolo / "images/test/d.jpg")
    written(yolo / "data.yaml", "val: images/val\ntest: images/test\nnames: [dog, cat]\n")
    with pytest.raises(InputError, match="remove its test key to use val"):
        open_set(yolo / "data.yaml", "test", True)


def test_yolo_text_with_scores(yolo, tmp_path):
    written(tmp_path / "found/labels/a.txt", "1 0.5 0.5 0.25 0.5 0.9\n")
    written(tmp_path / "found/labels/c.txt", "0 0.5 0.5 0.25 0.5 0.8\n")
    found = values(surefoot.score(tmp_path / "found", yolo / "data.yaml").findings)
    assert (found["map"], found["tp"], found["fp"], found["fn"]) == (0.5, 1, 1, 1)
    written(tmp_path / "found/labels/c.txt", "0 0.5 0.5 0.25 0.5\n")
    with pytest.raises(InputError, match="save_conf"):
        surefoot.score(tmp_path / "found", yolo)


def test_text_in_pixels_scores_as_its_conversion_to_coco(real_data):
    home = real_data("detector-outputs.tar.xz") / "detector-outputs/voc2012-100"
    text, coco = (
        values(surefoot.score(home / name, home / "instances.json", methods="vanilla").findings)
        for name in ("detections", "results.json")
    )
    assert text == pytest.approx(coco)


def test_classes_join_by_name_and_strange_ids_are_named(tmp_path):
    truth = truth_of([(0, 1, BOX), (1, 3, BOX)], 2, [(1, "a"), (3, "b")])
    boxes = [(0, 0, BOX, 0.9), (1, 1, BOX, 0.9)]
    with pytest.raises(InputError, match=r"class numbers .*: 0, against 1, 3.*task\.names"):
        scored(tmp_path, truth, boxes)
    assert values(scored(tmp_path, truth, boxes, names=str(written(tmp_path / "names.txt", "A\nB\n"))))["map"] == 1
    with pytest.raises(InputError, match=r"images that are not among .*: 7, against"):
        scored(tmp_path, truth, [(7, 1, BOX, 0.9)])


@pytest.mark.parametrize(
    ("box", "score", "message"),
    [
        ([1, 1, -5, 5], 0.5, "negative size"),
        ([1, 1, 5], 0.5, "cannot be read"),
        (BOX, 87, "score of 87"),
        (BOX, None, "not a number"),
    ],
)
def test_bad_boxes_are_refused(tmp_path, box, score, message):
    with pytest.raises(InputError, match=message):
        scored(tmp_path, truth_of([(0, 1, BOX)]), [(0, 1, box, score)])


def test_a_missing_image_is_named(tmp_path):
    truth = squares(tmp_path)
    (tmp_path / "3.png").unlink()
    with pytest.raises(InputError, match=r"missing .*3\.png"):
        open_set(truth, "test", True)


def test_several_sets_join_their_classes_by_name(tmp_path):
    for year, name in (("2007", "dog"), ("2012", "cat")):
        blank(tmp_path / year / "a.jpg")
        written(tmp_path / year / "a.xml", voc_xml([(name, (1, 1, 9, 9))]))
    images = open_set({year: tmp_path / year for year in ("2007", "2012")}, "train", True)
    assert [images.classes[int(each.table[0, 4])] for each in images.targets] == ["dog", "cat"]
    assert images.images[1].size == (64, 48) and len(set(images.ids)) == 2


def test_validation_boxes_of_test_images_are_left_out(tmp_path):
    truth, boxes = random_scene(1, 20)
    held = written(tmp_path / "held.json", results_of(boxes)), written(tmp_path / "held_truth.json", truth)
    test = written(tmp_path / "test.json", results_of(box for box in boxes if box[0] < 8))
    test_truth = written(tmp_path / "test_truth.json", random_scene(1, 8)[0])
    findings = surefoot.score(test, test_truth, validation=held[0], validation_truth=held[1]).findings
    assert findings.images == {"validation": 12, "test": 8}
