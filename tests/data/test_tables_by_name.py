"""Columns are read by their names, in files and data frames, by score, a Scorer and a guard."""

import numpy as np
import pytest
import torch
from colour_toys import LABELS as COLOURS
from colour_toys import NLL, PIXELS, Colours, audit, class_folders
from PIL import Image

import surefoot
from surefoot import InputError

pd = pytest.importorskip("pandas")

NAMES = np.array(["dog", "ant", "cow"])
LOGITS = 2 * torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
PROBS = LOGITS.softmax(1).numpy()
LABELS = torch.multinomial(LOGITS.softmax(1), 1, generator=torch.Generator().manual_seed(1))[:, 0].numpy()
LOSS = -np.log(PROBS[range(60), LABELS]).mean()
ORDER = (-PROBS).argsort(1)
RANKED = np.take_along_axis(PROBS, ORDER, 1)


def score(*given, **options):
    return surefoot.score(*given, methods="vanilla", **options)


def ranks(count, classes, scores, names=NAMES):
    columns = {classes.format(rank + 1): names[ORDER[:, rank]] for rank in range(count)}
    return pd.DataFrame(columns | {scores.format(rank + 1): RANKED[:, rank] for rank in range(count)})


FRAMES = {
    "names": (pd.DataFrame(PROBS, columns=NAMES), NAMES[LABELS]),
    "prefixed": (
        pd.DataFrame(PROBS, columns=NAMES).add_prefix("prob_"),
        pd.Series(NAMES[LABELS], index=range(60, 0, -1)),
    ),
    "numbers out of order": (pd.DataFrame(PROBS)[[2, 0, 1]], LABELS),
    "numbers from 1": (pd.DataFrame(PROBS, columns=[1, 2, 3]), LABELS + 1),
    "one-hot": (pd.DataFrame(PROBS, columns=NAMES), pd.get_dummies(NAMES[LABELS])),
    "letters": (pd.DataFrame(PROBS, columns=list("zyx")), np.array(list("zyx"))[LABELS]),
    "all ranks": (ranks(3, "top{}_label", "top{}_prob"), NAMES[LABELS]),
    "ranks by number": (ranks(3, "index_{}", "prob_{}", np.arange(3)), LABELS),
}


@pytest.mark.parametrize("form", FRAMES)
def test_a_data_frame_is_read_by_name(form):
    frame, labels = FRAMES[form]
    results, scorer, backwards = score(frame, labels), surefoot.Scorer(), frame[frame.columns[::-1]]
    scorer.update(probs=frame[:30], labels=labels[:30])
    scorer.update(probs=backwards[30:], labels=labels[30:])
    assert [results["nll"], scorer.compute()["nll"]] == pytest.approx([LOSS, LOSS], 1e-5)
    assert results.guard(backwards).label.tolist() == results.guard(frame).label.tolist()


def test_a_guard_reads_one_row_by_name_and_refuses_other_classes():
    frame = pd.DataFrame(LOGITS.numpy(), columns=NAMES)
    guard = score(frame.assign(label=NAMES[LABELS])).guard
    assert guard(frame[NAMES[::-1]].iloc[0]).label.tolist() == [PROBS[0].argmax()]
    with pytest.raises(InputError, match="emu"):
        guard(frame.rename(columns={"ant": "emu"}))
    assert surefoot.fit_temperature(frame, NAMES[LABELS]) == pytest.approx(surefoot.fit_temperature(LOGITS, LABELS))


@pytest.mark.parametrize(
    "frame",
    [
        ranks(2, "pred_{}", "prob_{}"),
        ranks(2, "class{}", "score{}"),
        ranks(2, "top{}", "top{}_conf"),
        ranks(1, "top{}_class", "top{}_prob"),
        pd.DataFrame({"pred": NAMES[ORDER[:, 0]], "prob_top1": RANKED[:, 0], "prob_top2": RANKED[:, 1]}),
    ],
)
def test_some_ranks_give_the_top_class_and_its_confidence(tmp_path, frame):
    frame.assign(true_label=NAMES[LABELS]).to_csv(tmp_path / "ranks.csv")
    results = score(tmp_path / "ranks.csv")
    assert [results["accuracy"], results["confidence"]] == pytest.approx(
        [(ORDER[:, 0] == LABELS).mean(), RANKED[:, 0].mean()]
    )


def test_ranks_without_their_classes_are_refused():
    with pytest.raises(InputError, match="are ranks"):
        score(pd.DataFrame(RANKED, columns=["top1_prob", "top2_prob", "top3_prob"]), LABELS)


def test_torch_files_workbooks_and_the_arrays_of_transformers(tmp_path):
    np.savez(tmp_path / "a.npz", predictions=LOGITS, label_ids=LABELS)
    torch.save({"logits": LOGITS, "labels": NAMES[LABELS], "classes": NAMES.tolist(), "epoch": 3}, tmp_path / "b.pt")
    torch.save((LOGITS, LABELS), tmp_path / "c.pth", pickle_protocol=5)
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "d.xlsx") as book:
        pd.DataFrame({"notes": ["made on Monday"]}).to_excel(book, sheet_name="about")
        FRAMES["names"][0].assign(label=NAMES[LABELS]).to_excel(book, sheet_name="outputs", startrow=2)
    assert [score(file)["nll"] for file in sorted(tmp_path.iterdir())] == pytest.approx([LOSS] * 4, 1e-5)
    torch.save(LOGITS, tmp_path / "e.pt")
    pd.DataFrame(np.eye(3)[LABELS], columns=NAMES).to_csv(tmp_path / "truth.csv")
    assert score(tmp_path / "e.pt", tmp_path / "truth.csv")["nll"] == pytest.approx(LOSS, 1e-5)
    torch.save(Colours().state_dict(), tmp_path / "f.pt")
    with pytest.raises(InputError, match="checkpoint"):
        score(tmp_path / "f.pt")


def images_in(folder):
    folder.mkdir(parents=True)
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"{number:03}.png")


IDS = [f"{number:03}" for number in range(len(PIXELS))]


@pytest.mark.parametrize(
    "columns",
    [
        {"image_id": [f"{name}.png" for name in IDS], "label": COLOURS},
        {"id_code": IDS, "diagnosis": COLOURS},
        {"image": IDS, "MEL": COLOURS == 0, "NV": COLOURS == 1, "BCC": COLOURS == 2},
        {"id": IDS, "age": 40, **{f"label_{name}": 1.0 * (at == COLOURS) for at, name in enumerate("cba")}},
    ],
)
def test_a_table_of_names_or_ids_finds_its_images(tmp_path, columns):
    for folder in ("test_images", "test_masks", "train_images"):
        images_in(tmp_path / folder)
    for file in tmp_path.glob("t*_[mi]*/*.png"):
        if file.parent.name != "test_images":
            Image.new("RGB", (8, 8)).save(file)
    pd.DataFrame(columns).to_csv(tmp_path / "test.csv", index=False)
    assert audit(Colours(), tmp_path / "test.csv")["nll"] == pytest.approx(NLL, 1e-4)


def test_ids_that_fit_two_folders_are_a_question_and_a_missing_one_is_named(tmp_path):
    images_in(tmp_path / "left")
    pd.DataFrame({"id": [*IDS[:-1], "lost"], "label": COLOURS}).to_csv(tmp_path / "list.csv", index=False)
    with pytest.raises(InputError, match="lost"):
        audit(Colours(), tmp_path / "list.csv")
    images_in(tmp_path / "right")
    with pytest.raises(InputError, match=r"left/000\.png, right/000\.png"):
        audit(Colours(), tmp_path / "list.csv")


def test_a_single_label_run_refuses_several_labels_by_name(tmp_path):
    images_in(tmp_path / "set" / "images")
    hot = np.eye(3, dtype=int)[COLOURS] | np.eye(3, dtype=int)[COLOURS // 2]
    tables = [
        pd.DataFrame(hot, columns=NAMES).assign(id=IDS),
        pd.DataFrame({"id": IDS, "labels": ["dog", "ant", "cow", "dog cow"] * 9}),
        pd.DataFrame({"id": IDS, "labels": ["dog", "ant", "cow", "dog|emu"] * 9}),
        pd.DataFrame({"id": IDS[:18] * 2, "label": [0] * 18 + [1] * 18}),
    ]
    for table in tables:
        table.to_csv(tmp_path / "set" / "labels.csv", index=False)
        with pytest.raises(InputError, match="multi-label"):
            audit(Colours(), tmp_path / "set", task="classification")
    folders = class_folders(tmp_path / "folders")
    for file in (folders / "ant").iterdir():
        (folders / "bee" / file.name).write_bytes(file.read_bytes())
    for attempt in (
        lambda: audit(Colours(), folders, task="classification"),
        lambda: audit(Colours(), list(zip(PIXELS, hot, strict=True)), task="classification"),
        lambda: score(LOGITS[:36], hot, task="classification"),
        lambda: score(LOGITS.sigmoid(), LABELS),
        lambda: surefoot.fit_temperature(LOGITS[:36], hot),
    ):
        with pytest.raises(InputError, match="multi-label"):
            attempt()
