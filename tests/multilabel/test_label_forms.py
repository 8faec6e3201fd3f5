"""Every way of writing the same labels gives the same figures, and the task is recognised and said."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from multilabel.tag_toys import LABELS, listed, logits_and_truth, pixels_and_truth, tagger, write_images
from sklearn.metrics import average_precision_score
from torch.utils.data import TensorDataset

import surefoot
from surefoot import InputError
from surefoot.data.label_sets import listing_several, parse_label_sets
from surefoot.models.options import ModelOptions
from surefoot.tasks.classification.loader import ClassificationLoader

PIXELS, TRUTH = pixels_and_truth(40)
LISTS = listed(TRUTH)
with torch.no_grad():
    LOGITS = tagger()(PIXELS / 255)
QUICK = {"methods": "vanilla", "shifts": "none", "mean": 0, "std": 1, "progress": False}


def mean_ap(rows=slice(None), columns=slice(None)):
    return pytest.approx(average_precision_score(TRUTH[rows][:, columns], LOGITS[rows][:, columns]))


def write_csv(path, header, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


@pytest.fixture
def files(tmp_path):
    return write_images(tmp_path, PIXELS)


CELLS = {
    "semicolons": [";".join(each) for each in LISTS],
    "bars, with a word for none": ["|".join(each) or "No Finding" for each in LISTS],
    "commas and capitals": [", ".join(each).title() for each in LISTS],
    "Python's lists": [str(each) for each in LISTS],
    "JSON": [json.dumps(each) for each in LISTS],
    "numbers": [" ".join(map(str, np.flatnonzero(row))) for row in TRUTH],
    "numbers with commas": [",".join(map(str, np.flatnonzero(row))) for row in TRUTH],
    "multi-hot as NumPy prints it": [str(row) for row in TRUTH.float().numpy()],
}


@pytest.mark.parametrize("form", CELLS)
def test_a_list_in_a_cell(form):
    sets = parse_label_sets(np.array(CELLS[form], dtype=object), "The table")
    assert torch.equal(sets.present[:, [name != "No Finding" for name in sets.names]], TRUTH)


def test_the_keys_of_a_dict_are_not_labels():
    with pytest.raises(InputError, match="has a dict"):
        surefoot.score(LOGITS, [dict(zip(LABELS, row, strict=True)) for row in TRUTH.tolist()], task="multilabel")


def test_lists_of_numbers_that_are_equally_long_are_not_multi_hot():
    assert parse_label_sets([[0, 2], [1, 2]], "The list").present.tolist() == [[True, False, True], [False, True, True]]


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["cat", "dog", "cat;dog"], "cat;dog"),
        (["cat", "dog", "either|or"], ""),
        (["benign", *(f"{first}+{second}" for first in "345" for second in "345")], ""),
        (["beach, sunny", "beach, cloudy", "forest, sunny", "forest, cloudy", "other"], ""),
        (["CD4+", "CD8+", "CD4+CD8+"], ""),
        (["0,5", "1", "1,5"], ""),
        (["car", "red car", "blue car", "bus", "red bus", "blue bus"], ""),
        (["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"], ""),
        (["red car", "blue car", "red bus", "blue bus", "green car", "green bus"], ""),
        ([f"{plant} {state}" for plant in ("tomato", "potato") for state in ("early blight", "late blight", "ok")], ""),
    ],
)
def test_names_of_several_words_are_no_lists(names, found):
    assert listing_several(names) == found


@pytest.mark.parametrize("form", ["semicolons", "bars, with a word for none", "numbers"])
def test_a_manifest_with_lists(tmp_path, files, form):
    table = write_csv(tmp_path / "test.csv", ["file", "tags"], zip(files, CELLS[form], strict=True))
    results = surefoot.audit(tagger(), table, **QUICK)
    assert results["map"] == mean_ap()
    assert f"multi-label, because {(TRUTH.sum(1) > 1).sum()} of 40 images have several labels" in results.verdict


def test_a_separator_inside_every_cell_is_not_the_table_s(tmp_path, files):
    rows = (TRUTH.sum(1) == 2).nonzero()[:, 0].tolist()
    table = write_csv(tmp_path / "test.csv", ["file", "labels"], [(files[row], ";".join(LISTS[row])) for row in rows])
    assert surefoot.audit(tagger(), table, classes=LABELS, **QUICK)["map"] == mean_ap(rows)


def test_a_column_for_each_label_is_read_by_name(tmp_path, files):
    rows = [
        (name, *row[::-1], number % 2)
        for number, (name, row) in enumerate(zip(files, TRUTH.int().tolist(), strict=True))
    ]
    table = write_csv(tmp_path / "test.csv", ["file", "Red", "Green", "Blue_Sky", "outdoors"], rows, ";")
    results = surefoot.audit(tagger(), table, classes=LABELS, **QUICK)
    assert results["map"] == mean_ap()
    assert "The model has no output for outdoors" in results.verdict


def test_an_output_that_the_data_does_not_annotate_is_left_out(tmp_path, files):
    rows = [(name, row[0], row[2]) for name, row in zip(files, TRUTH.int().tolist(), strict=True)]
    table = write_csv(tmp_path / "test.csv", ["file", "blue sky", "red"], rows)
    results = surefoot.audit(tagger(), table, classes=LABELS, **QUICK)
    assert results["map"] == mean_ap(columns=[0, 2])
    assert results.guard.classes == ("blue sky", "red") and "does not annotate green" in results.verdict
    torch.testing.assert_close(results.guard(PIXELS).probs.argsort(0), LOGITS[:, [0, 2]].argsort(0))


def test_a_row_or_a_folder_for_each_label_of_an_image(tmp_path, files):
    pairs = [(name, label) for name, labels in zip(files, LISTS, strict=True) for label in labels]
    table = write_csv(tmp_path / "test.csv", ["file", "label"], pairs)
    for name, label in pairs:
        (tmp_path / "filed" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "filed" / label / name).write_bytes((tmp_path / name).read_bytes())
    for data in (table, tmp_path / "filed"):
        assert surefoot.audit(tagger(), data, **QUICK)["map"] == mean_ap(TRUTH.any(1))


def test_a_dataset_and_a_parquet_file(tmp_path, files):
    assert surefoot.audit(tagger(), TensorDataset(PIXELS, TRUTH.float()), **QUICK)["map"] == mean_ap()
    features = {"labels": {"feature": {"names": LABELS[::-1], "_type": "ClassLabel"}, "_type": "Sequence"}}
    columns = {
        "image": [{"bytes": (tmp_path / name).read_bytes()} for name in files],
        "labels": [np.flatnonzero(row.flip(0)).tolist() for row in TRUTH],
    }
    pq.write_table(
        pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}),
        tmp_path / "test.parquet",
    )
    assert surefoot.audit(tagger(), tmp_path / "test.parquet", classes=LABELS, **QUICK)["map"] == mean_ap()


def write_voc(root, files):
    (root / "Annotations").mkdir()
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"
    for name, labels in zip(files, LISTS, strict=True):
        objects = "".join(f"<object><name>{label}</name>{box}</object>" for label in labels * 2)
        (root / "Annotations" / name).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")
    return root


def write_coco(root, files):
    entries = [
        {
            "id": number,
            "image_id": image + 1,
            "category_id": 10 * label,
            "bbox": [0, 0, 4, 4],
            "segmentation": [[0, 0, 4, 0, 4, 4]],
        }
        for number, (image, label) in enumerate(TRUTH.nonzero().tolist())
    ]
    content = {
        "images": [{"id": number, "file_name": name, "width": 8, "height": 8} for number, name in enumerate(files, 1)],
        "categories": [{"id": 10 * number, "name": name} for number, name in enumerate(LABELS)],
        "annotations": entries,
    }
    (root / "JPEGImages" / "truth.json").write_text(json.dumps(content))
    return root / "JPEGImages" / "truth.json"


@pytest.mark.parametrize("write", [write_voc, write_coco])
def test_the_classes_present_in_files_of_objects(tmp_path, write):
    files = write_images(tmp_path / "JPEGImages", PIXELS)
    data = write(tmp_path, files)
    results = surefoot.audit(tagger(), data, **QUICK)
    assert results["map"] == mean_ap() and "annotated with objects" in results.verdict
    outputs = pd.DataFrame(LOGITS.numpy(), columns=[f"logit_{name}" for name in LABELS]).assign(file=files)
    assert surefoot.score(outputs[::-1], data, methods="vanilla")["map"] == mean_ap()


def test_a_segmenter_that_also_classifies_stays_a_segmenter(tmp_path):
    class TwoHeads(torch.nn.Conv2d):
        def forward(self, images):
            maps = super().forward(images)
            return {"classes": maps.mean((2, 3)), "out": maps}

    data = write_coco(tmp_path, write_images(tmp_path / "JPEGImages", PIXELS))
    results = surefoot.audit(TwoHeads(3, 4, 1), data, classes=("background", *LABELS), **QUICK)
    assert results.findings.profile.task == "segmentation"


def test_saved_outputs_in_every_form(tmp_path):
    probs, marks = LOGITS.double().sigmoid().numpy(), TRUTH.int().numpy()
    ids = [f"{number}.jpg" for number in range(40)]
    frame = pd.DataFrame(probs, columns=[f"prob_{name}" for name in LABELS]).assign(file=ids)
    np.savez(tmp_path / "both.npz", logits=LOGITS, labels=marks)
    frame.assign(labels=CELLS["semicolons"]).to_csv(tmp_path / "lists.csv")
    frame.assign(labels=LISTS).to_parquet(tmp_path / "lists.parquet")
    frame.assign(**{f"label_{name}": marks[:, at] for at, name in enumerate(LABELS)}).to_csv(tmp_path / "wide.csv")
    frame.assign(**dict(zip(LABELS, np.where(marks.T, "Yes", "no"), strict=True))).to_csv(tmp_path / "words.csv")
    torch.save((LOGITS, TRUTH), tmp_path / "pair.pt")
    truth = pd.DataFrame(marks, columns=LABELS).assign(file=ids).iloc[::-1, ::-1]
    inputs = [
        (tmp_path / name,) for name in ("both.npz", "lists.csv", "lists.parquet", "wide.csv", "words.csv", "pair.pt")
    ]
    for given in [*inputs, (LOGITS, TRUTH), (probs, marks.tolist()), (frame, LISTS), (frame, truth)]:
        assert surefoot.score(*given, methods="vanilla")["map"] == mean_ap()


def test_a_model_s_sigmoids_are_evidence_and_the_task_can_be_stated(tmp_path):
    single = TRUTH.sum(1) == 1
    data = TensorDataset(PIXELS[single], TRUTH[single].int().argmax(1))
    results = surefoot.audit(tagger(sigmoid=True), data, **QUICK)
    assert "multi-label, because Sequential ends in 3 sigmoids" in results.verdict
    assert surefoot.audit(tagger(), data, **QUICK).findings.profile.task == "classification"
    assert surefoot.audit(tagger(), data, task="multi-label", **QUICK)["map"] == mean_ap(single)
    with pytest.raises(InputError, match="--task multilabel"):
        surefoot.score(LOGITS, TRUTH, task="classification")


def test_a_hugging_face_configuration_is_evidence(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[4],
        depths=[1],
        id2label=dict(enumerate(LABELS)),
        problem_type="multi_label_classification",
    )
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "model")
    for label, pixels in zip(LABELS, PIXELS.chunk(3), strict=True):
        write_images(tmp_path / "photos" / label, pixels)
    results = surefoot.audit(f"hf:{tmp_path / 'model'}", tmp_path / "photos", size=8, out=tmp_path / "run", **QUICK)
    assert "says that it is a multi-label model" in results.verdict
    assert surefoot.Guard.load(tmp_path / "run")(PIXELS).probs.shape == (40, 3)
    stated = surefoot.audit(f"hf:{tmp_path / 'model'}", tmp_path / "photos", size=8, task="classification", **QUICK)
    assert stated.findings.profile.task == "classification"


@pytest.mark.parametrize("value", [2, -1, 0.5, np.nan])
def test_labels_that_are_neither_one_hot_nor_multi_hot(tmp_path, files, value):
    marks = TRUTH.double().numpy()
    marks[7, 1] = value
    table = tmp_path / "test.csv"
    pd.DataFrame(marks, columns=LABELS).assign(file=files).to_csv(table, index=False)
    for task in (None, "multilabel"):
        with pytest.raises(InputError, match=r"row 8: .*neither one-hot nor multi-hot"):
            surefoot.audit(tagger(), table, task=task, **QUICK)
        with pytest.raises(InputError, match=r"row 8: .*neither one-hot nor multi-hot"):
            surefoot.score(LOGITS, marks, task=task)
    with pytest.raises(InputError, match="neither one-hot nor multi-hot"):
        surefoot.Scorer().update(LOGITS, marks)


def test_a_fault_of_single_label_data_is_not_blamed_on_the_task(tmp_path, files):
    names = [f"{colour} {thing}" for colour in ("red", "blue", "green") for thing in ("car", "bus")]
    table = write_csv(tmp_path / "test.csv", ["file", "label"], zip(files, names * 7, strict=False))
    with pytest.raises(InputError, match=r"has 6 classes .* but the model has 3") as raised:
        surefoot.audit(tagger(), table, **QUICK)
    assert "multi" not in str(raised.value)


def test_a_faulty_row_does_not_make_a_classifier_s_outputs_multi_label():
    logits, _ = logits_and_truth(100, 5)
    one_hot = torch.eye(5)[torch.arange(100) % 5]
    one_hot[1:4, 0] = 1
    with pytest.raises(InputError, match=r"row 2.*--task multilabel"):
        surefoot.score(logits.softmax(1), one_hot)
    names = ["red car", "red bus", "blue car", "blue bus", "car"]
    frame = pd.DataFrame(logits.numpy(), columns=[f"logit_{name}" for name in names])
    with pytest.raises(InputError, match="row 1: the label is missing"):
        surefoot.score(frame.assign(label=[None, *names[1:], *names * 19]))


def test_two_unnamed_outputs_beside_two_columns_of_0_and_1_are_a_question(tmp_path, files):
    rows = [(name, *row[:2]) for name, row in zip(files, TRUTH.int().tolist(), strict=True)]
    table = write_csv(tmp_path / "test.csv", ["file", "cancer", "implant"], rows)
    network = tagger().append(torch.nn.Linear(3, 2))
    with pytest.raises(InputError, match="two classes of one label"):
        surefoot.audit(network, table, **QUICK)
    assert surefoot.audit(network, table, task="multilabel", **QUICK).guard.classes == ("cancer", "implant")


def test_class_folders_are_trained_on_whatever_their_names(tmp_path):
    names = ("rust", "rust+scab", "scab")
    for name, pixels in zip(names, PIXELS.chunk(3), strict=True):
        write_images(tmp_path / name, pixels)
    loader = ClassificationLoader({})
    data = loader.open_data(tmp_path, "train", labelled=True)
    assert loader.open_model(ModelOptions(mean=0, std=1), tagger(), data, to_train=True).classes == names


def test_a_stray_second_label_is_a_question_and_no_evidence():
    logits, _ = logits_and_truth(300, 3)
    one_hot = torch.eye(3)[torch.arange(300) % 3]
    assert surefoot.score(logits, one_hot, methods="vanilla").findings.profile.task == "classification"
    one_hot[5] = 1
    with pytest.raises(InputError, match=r"row 6.*--task multilabel"):
        surefoot.score(logits, one_hot)


def test_what_cannot_be_judged_is_refused():
    data = TensorDataset(PIXELS, TRUTH)
    with pytest.raises(InputError, match="ends in a softmax"):
        surefoot.audit(tagger().append(torch.nn.Softmax(1)), data, **QUICK)
    with pytest.raises(InputError, match="no image has any"):
        surefoot.score(LOGITS, TRUTH & False, task="multilabel")
    with pytest.raises(InputError, match="3 labels with no names, but the model has 6 outputs"):
        surefoot.score(logits_and_truth(40)[0], TRUTH)
    frame = pd.DataFrame(LOGITS.numpy(), columns=["logit_sky", "logit_green", "logit_red"])
    with pytest.raises(InputError, match=r"does not know \(blue sky\), and lacks .* \(sky\)"):
        surefoot.score(frame, LISTS)
    chosen = surefoot.score(frame, LISTS, methods="vanilla", settings={"task.labels": "red,green"})
    assert chosen["map"] == mean_ap(columns=[1, 2])
    with pytest.raises(InputError, match="needs classes that exclude each other"):
        surefoot.score(LOGITS, TRUTH, methods="vanilla+matrix")


def test_real_coco_annotations_by_image_id_and_with_voc_s_names(real_data):
    file = real_data("coco-val2017-subset.tar.xz") / "coco" / "annotations" / "instances_val2017.json"
    content = json.loads(file.read_text())
    categories = {"person": 1, "motorbike": 4, "sofa": 63, "diningtable": 67}
    pairs = {(each["image_id"], each["category_id"]) for each in content["annotations"]}
    ids = [each["id"] for each in content["images"]]
    truth = np.array([[(image, category) in pairs for category in categories.values()] for image in ids])
    logits = 2 * truth - 1 + np.random.default_rng(0).normal(size=truth.shape)
    outputs = pd.DataFrame(logits, columns=[f"logit_{name}" for name in categories]).assign(image_id=ids)
    assert surefoot.score(outputs, file, methods="vanilla")["map"] == pytest.approx(
        average_precision_score(truth, logits)
    )
