import contextlib
import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from surefoot.core.errors import InputError
from surefoot.data.saved.outputs import outputs_from_arrays, read_outputs

PROBS = np.array([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5]])
CLEAN = "label,prob_0,prob_1,prob_2\n1,0.7,0.2,0.1\n2,0.25,0.25,0.5\n"


@pytest.fixture
def save(tmp_path):
    def write(text, name="outputs.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def assert_probs(outputs, expected):
    assert outputs.logits.dtype == torch.float32
    np.testing.assert_allclose(outputs.logits[0].softmax(-1), expected, atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffRun 3, final\r\n\r\nLABEL;Prob 0;Prob 1;Prob 2\r\n1;0,7;0,2;0,1\r\n;;;\r\n \r\n2;0,25;0,25;0,5\r\n",
        "Results,,,,\n,p2,p0,p1,y_true\n0,0.1,0.7,0.2,1.0\n1,0.5,0.25,0.25,2.0\n",
        "0\t1\t2\ttarget\n0.7\t0.2\t0.1\t1\n0.25\t0.25\t0.5\t2\n",
        'label, probs\n1,"[0.7, 0.2, 0.1]"\n2,[0.25 0.25 0.5 ]\n',
        "label,p(ant),p(bee),p(cow),pred,confidence\nBee,70%,20%,10%,ant,0.7\ncow,25%,25%,50%,cow,0.5\n",
        "file,ant,bee,cow,age,class,\na.png,0.7,0.2,0.1,31.5,bee,\nb.png,0.25,0.25,0.5,60,cow,\n",
        "ant,bee,cow,label\n70,20,10,bee\n25,25,50,cow\n",
        "y_0,y_1,y_2,a_prob,b_prob,c_prob\n0,1,0,0.7,0.2,0.1\n0,0,1,0.25,0.25,0.5\n",
    ],
)
def test_csv_as_people_save_it(save, text):
    outputs = read_outputs(save(text))
    assert_probs(outputs, PROBS)
    assert (outputs.labels.tolist(), len(outputs.classes), outputs.top_label) == ([1, 2], 3, None)
    assert "as probabilities" in outputs.notes[0]


def test_a_note_says_when_the_order_of_the_columns_decided(save):
    assert read_outputs(save("label,dog,cat\n0,0.9,0.1\n")).notes[1].endswith("taken to be dog, cat.")
    assert read_outputs(save("label,p0,p1\ndog,0.9,0.1\ncat,1,0\n")).notes[1].endswith("taken to be cat, dog.")
    assert len(read_outputs(save(CLEAN)).notes) == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {"predictions": PROBS, "ground_truth": [1, 2]},
        {"logits": np.log(PROBS) + 5, "probs": PROBS[::-1], "labels": np.eye(3)[[1, 2]], "temperature": 1.0},
        {"y_prob": PROBS, "y_true": ["b", "c"], "class_names": ["a", "b", "c"]},
        {"probs": np.stack([PROBS, PROBS[::-1]]), "targets": [[1], [2]]},
        {"arr_0": PROBS, "arr_1": [1, 2]},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez(tmp_path / "outputs.npz", **arrays)
    outputs = read_outputs(tmp_path / "outputs.npz")
    assert_probs(outputs, PROBS)
    assert outputs.labels.tolist() == [1, 2]


def test_npz_never_unpickles(tmp_path):
    np.savez(tmp_path / "outputs.npz", logits=np.array([{}, {}]), labels=[0, 1])
    with pytest.raises(InputError, match="pickles are never loaded"):
        read_outputs(tmp_path / "outputs.npz")


def test_parquet_with_a_list_column_ids_and_groups(tmp_path):
    columns = {"id": [7, 9], "patient": ["x", "x"], "logits": np.log(PROBS).tolist(), "label": [1, 2]}
    pq.write_table(pa.table(columns), tmp_path / "outputs.parquet")
    outputs = read_outputs(tmp_path / "outputs.parquet")
    assert_probs(outputs, PROBS)
    assert (outputs.ids, outputs.groups) == (["7", "9"], ["x", "x"])


def test_numbered_columns_are_ordered_by_number(save):
    names = sorted(f"logit_{number}" for number in range(12))
    outputs = read_outputs(save(",".join(names) + "\n" + ",".join(name[6:] for name in names)), labelled=False)
    assert (outputs.logits[0, 0].tolist(), outputs.labels) == (list(range(12)), None)


def test_truth_is_joined_by_id_or_by_order(save, tmp_path):
    outputs = save("file,ant,bee,cow\nx/a.png,0.7,0.2,0.1\nx/b.png,0.25,0.25,0.5\n")
    joined = read_outputs(outputs, save("id,label,patient\nb,cow,1\nz,ant,2\na,bee,3\n", "truth.csv"))
    assert (joined.labels.tolist(), joined.groups) == ([1, 2], ["3", "1"])
    with pytest.raises(InputError, match=r"no label for x/b\.png"):
        read_outputs(outputs, save("id,label\nx/a.png,bee\n", "truth.csv"))
    np.save(tmp_path / "outputs.npy", PROBS)
    np.save(tmp_path / "truth.npy", [1, 2])
    for path in (tmp_path / "outputs.npy", save("0.7,0.2,0.1\n0.25,0.25,0.5\n")):
        for truth in (tmp_path / "truth.npy", save("1\n2\n", "truth.txt")):
            assert read_outputs(path, truth).labels.tolist() == [1, 2]
    with pytest.raises(InputError, match=r"2 images, but .* 3 labels"):
        read_outputs(outputs, save("1\n2\n0\n", "truth.txt"))


def test_a_truth_file_of_names_needs_no_header(save):
    outputs = save("ant,bee,cow\n0.7,0.2,0.1\n0.25,0.25,0.5\n")
    assert read_outputs(outputs, save("bee\ncow\n", "truth.txt")).labels.tolist() == [1, 2]


def test_top1_keeps_confidences_near_1_apart(save):
    outputs = read_outputs(save("true_label,pred_label,confidence\n3,4,0.999999999\n0,0,0.9999999999\n1,1,1\n"))
    assert (outputs.top_label.tolist(), outputs.labels.tolist(), len(outputs.classes)) == ([4, 0, 1], [3, 0, 1], 5)
    assert outputs.logits[0, :2, 0].tolist() == pytest.approx([math.log(1e-9), math.log(1e-10)], abs=1e-4)
    assert -math.inf < outputs.logits[0, 2, 0] < outputs.logits[0, 1, 0]


def test_top1_with_names_per_cent_and_other_columns(save):
    outputs = read_outputs(save("label,prediction,confidence,w,h\ncat,Dog,90%,3.5,1\nemu,emu,60%,2.5,1\n"))
    assert [outputs.classes[number].lower() for number in (*outputs.labels, *outputs.top_label)] == [
        *("cat", "emu"),
        *("dog", "emu"),
    ]
    assert_probs(outputs, [[0.1, 0.9], [0.4, 0.6]])


@pytest.mark.parametrize(
    "text",
    [
        f"label,logit\n1,{math.log(4)}\n0,{-math.log(9)}\n",
        "label,score\nTrue,0.8\nFalse,0.1\n",
        "label,pred,prob\n1,1,0.8\n0,0,0.1\n",
        "label,prob_bad\nbad,0.8\ngood,0.1\n",
        "label,pred,prob\nbad,bad,0.8\ngood,good,0.1\n",
        "label,prob_0\n1,0.2\n0,0.9\n",
    ],
)
def test_one_sigmoid_becomes_two_columns(save, text):
    outputs = read_outputs(save(text))
    assert_probs(outputs, [[0.2, 0.8], [0.9, 0.1]])
    assert (outputs.labels.tolist(), outputs.top_label) == ([1, 0], None)


def test_a_probability_that_is_high_whichever_class_is_predicted_is_a_confidence(save):
    outputs = read_outputs(save("label,pred,prob\n1,1,0.8\n0,0,0.7\n"))
    assert outputs.top_label.tolist() == [1, 0]


def test_the_kind_is_settled_for_the_whole_file():
    mixed = torch.tensor([[0.9, 0.1], [3.0, -1.0]], requires_grad=True)
    assert torch.equal(outputs_from_arrays(mixed, [0, 0]).logits[0], mixed)
    assert_probs(outputs_from_arrays(mixed[:1], [0]), [[0.9, 0.1]])
    assert torch.equal(outputs_from_arrays(mixed[:1], [0], "logits").logits[0], mixed[:1])
    assert outputs_from_arrays([[0.7, 0.2, 0.1]], [0]).classes == ("0", "1", "2")


def test_rounded_probabilities_keep_a_sane_loss():
    generator = torch.Generator().manual_seed(0)
    probs = (3 * torch.randn(2000, 100, generator=generator)).softmax(-1)
    labels = torch.multinomial(probs, 1, generator=generator)[:, 0]
    logits = outputs_from_arrays(probs.round(decimals=2), labels).logits[0]
    assert float(logits.min()) == pytest.approx(math.log(1e-3 / 200), abs=0.3)
    exact = torch.nn.functional.cross_entropy(probs.log(), labels)
    assert exact < torch.nn.functional.cross_entropy(logits, labels) < exact + 0.5


def test_minus_infinity_is_a_probability_of_0():
    outputs = outputs_from_arrays([[0, 0, -math.inf]], [2])
    assert outputs.logits.isfinite().all()
    assert_probs(outputs, [[0.5, 0.5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("label,prob_0,prob_1\n", "is empty"),
        (CLEAN.replace("0.5", "nan"), "row 2: a value is missing, NaN"),
        (CLEAN.replace("0.5", ""), "row 2: a value is missing"),
        (CLEAN.replace("0.7", "inf"), "row 1: .* infinite"),
        (CLEAN.replace("0.5", "n/a"), "row 2: prob_2 is 'n/a'"),
        (CLEAN.replace("0.5", "0.9"), "row 2: .* do not sum to 1"),
        (CLEAN.replace("0.5", "1.5"), "row 2: a value is outside"),
        (CLEAN.replace(",0.5", ""), "Expected 4 columns, got 3"),
        (CLEAN.replace("\n2", "\n3"), r"label 3 \(first in row 2\) is out of range"),
        (CLEAN.replace("\n2", "\n-1"), "row 2: the label -1"),
        (CLEAN.replace("\n2", "\n1.5"), "row 2: the label 1.5"),
        (CLEAN.replace("\n2", "\n"), "row 2: the label is missing"),
        (CLEAN.replace("\n2", "\ncow"), "nothing says which"),
        (CLEAN.replace("label", "x"), "no labels"),
        ("label,a,b\n0,0.9,0.8\n", "do not sum to 1"),
        ("label,confidence\n0,0.9\n", "no outputs"),
        ("label,pred\n0,1\n", "no outputs"),
        ("label,logit_0,logit_1\n0,-inf,-inf\n", "row 1: no class has a finite logit"),
    ],
)
def test_bad_files_get_a_message(save, text, message):
    with pytest.raises(InputError, match=rf"outputs\.csv.*{message}"):
        read_outputs(save(text))


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [("top1/probs_resnet50_birds_logits.csv", 0.7314), ("probabilities/densenet-bc-100-cifar-100.npz", 0.7541)],
)
def test_real_files(real_data, name, accuracy):
    outputs = read_outputs(real_data("classifier-outputs.tar.xz") / "classifier-outputs" / name)
    predicted = outputs.logits[0].argmax(-1) if outputs.top_label is None else outputs.top_label
    assert (predicted == outputs.labels).double().mean() == pytest.approx(accuracy, abs=5e-5)


def assert_sound(outputs):
    assert outputs.logits.isfinite().all() and outputs.logits.shape[1] == len(outputs.labels) == len(outputs.ids)
    assert 0 <= outputs.labels.min() <= outputs.labels.max() < len(outputs.classes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".csv", ".npz", ".parquet"])
def test_a_damaged_file_gives_outputs_or_an_input_error(save, tmp_path, suffix):
    save(CLEAN)
    np.savez(tmp_path / "outputs.npz", probs=PROBS, labels=[1, 2])
    pq.write_table(pa.table({"probs": PROBS.tolist(), "label": [1, 2]}), tmp_path / "outputs.parquet")
    file = tmp_path / f"outputs{suffix}"
    whole, rng = file.read_bytes(), random.Random(0)
    for _ in range(200):
        at = rng.randrange(len(whole))
        file.write_bytes(whole[:at] + bytes([rng.choice(b'\0\xff\n,;"-.e9[ ')]) + whole[at + rng.choice([0, 1, 9]) :])
        with contextlib.suppress(InputError):
            assert_sound(read_outputs(file))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_any_mix_of_columns_gives_outputs_or_an_input_error(tmp_path, suffix):
    names = [
        "label",
        "pred",
        "confidence",
        "prob",
        "logits",
        "prob_a",
        "prob_b",
        "logit_0",
        "logit_1",
        "a",
        "b",
        "id",
        "patient",
        "classes",
        "y_0",
        "y_1",
        "index",
    ]
    contents = [[0, 1], [1, 0], [0.3, 0.6], [0.7, 0.4], ["a", "b"], [-2.0, math.nan], [True, False], ["", "x"]]
    contents += [[[0.5, 0.5], [0.1, 0.9]], [[1], [0]]]
    contents += [[0, 1, 1], np.ones((2, 2, 2)), [1j, 2j], [["a", "b"]]] if suffix == ".npz" else []
    file, rng, read = tmp_path / f"outputs{suffix}", random.Random(0), 0
    for _ in range(600):
        columns = {name: rng.choice(contents) for name in ["label", *rng.sample(names, rng.randint(1, 5))]}
        if suffix == ".npz":
            np.savez(file, **columns)
        else:
            rows = [columns, *zip(*columns.values(), strict=True)]
            file.write_text("\n".join(";".join(map(str, row)) for row in rows))
        with contextlib.suppress(InputError):
            assert_sound(read_outputs(file, rng.choice([None, None, file])))
            read += 1
    assert read > 10


def test_names_stored_as_bytes_are_utf8(tmp_path):
    np.savez(tmp_path / "outputs.npz", probs=PROBS, labels=[0, 2], classes=[b"bar", "café".encode(), b"pub"])
    assert read_outputs(tmp_path / "outputs.npz").classes == ("bar", "café", "pub")
