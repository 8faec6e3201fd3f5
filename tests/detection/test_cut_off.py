"""A guard says down to which score it needs boxes, and refuses those that were cut off higher."""

import json

import numpy as np
import pytest
import torch
from detection.scenes import results_of, truth_of, written

import surefoot

PLACES = [[100 * at, 10, 50, 50] for at in range(8)]


def detections(images, seed):
    """Each image has four objects, all found with scores of any size, and four weak false alarms."""
    random = np.random.default_rng(seed)
    scores = np.hstack([random.uniform(0.001, 1, (images, 4)), random.uniform(0.001, 0.4, (images, 4))])
    return [(image, 1, box, score) for image in range(images) for box, score in zip(PLACES, scores[image], strict=True)]


def tables(images, cut, seed=1):
    rows = torch.tensor([[x, y, x + w, y + h, score, 1] for *_, (x, y, w, h), score in detections(images, seed)])
    return [each[each[:, 4] >= cut] for each in rows.split(len(PLACES))]


def run(folder, **options):
    truth = written(folder / "truth.json", truth_of([(n, 1, box) for n in range(200) for box in PLACES[:4]], 200))
    boxes = written(folder / "results.json", results_of(detections(200, 0)))
    surefoot.score(boxes, truth, methods="vanilla", out=folder / "run", **options)
    return folder / "run"


@pytest.fixture(scope="module")
def watching(tmp_path_factory):
    return run(tmp_path_factory.mktemp("cut"), max_miss=0.1)


@pytest.fixture
def guard(watching):
    return surefoot.Guard.load(watching)


def exported(guard, folder):
    guard.export(json=folder / "table.json")
    return json.loads((folder / "table.json").read_text())


def test_the_promise_and_the_export_state_the_lowest_score_that_is_shown(guard, tmp_path):
    table = exported(guard, tmp_path)
    assert 0.9 * table["classes"][0]["show_from"] < table["cut_off"] <= table["classes"][0]["show_from"] < 0.15
    assert f"down to a score of {table['cut_off']:g}." in guard.promise


def test_the_report_states_it_too(watching):
    assert "boxes down to a score of 0." in (watching / "report.html").read_text()


def test_boxes_cut_higher_are_refused_from_files_and_from_memory(guard, tmp_path):
    file = written(tmp_path / "new.json", results_of(each for each in detections(30, 1) if each[3] >= 0.25))
    for given in (file, tables(30, 0.25)):
        with pytest.raises(surefoot.InputError, match=r"cut off: in 30 images with boxes, none scores under 0\.25"):
            guard(given)


def test_a_folder_of_text_that_was_cut_is_refused_whole(guard, tmp_path):
    written(tmp_path / "new/found.names", "unused\na")
    for number, table in enumerate(tables(30, 0.25)):
        lines = [" ".join(map(str, (1, score, *corners))) for *corners, score, _ in table.tolist()]
        written(tmp_path / f"new/{number}.txt", "\n".join(lines))
    with pytest.raises(surefoot.InputError, match="cut off: in 30 images"):
        guard(tmp_path / "new")


def test_boxes_cut_where_the_guard_says_get_the_same_answers(guard, tmp_path):
    cut = exported(guard, tmp_path)["cut_off"]
    ours, whole = guard(tables(1000, cut)), guard(tables(1000, 0))
    assert ours.reason == whole.reason and torch.cat(ours.score).equal(torch.cat(whole.score))
    assert all(len(guard(each)) == 1 for each in tables(220, cut, seed=2))


def test_a_few_confident_boxes_are_answered_however_often(guard):
    sure = torch.tensor([[0, 0, 9, 9, score, 1] for score in (0.99, 0.95, 0.9)])
    assert all(guard(sure).accepted[0].tolist() == [True] * 3 for _ in range(40))
    assert len(guard([sure[:0]] * 100)) == 100


def test_the_evidence_of_single_images_adds_up(guard):
    with pytest.raises(surefoot.InputError, match="recent input"):
        for each in tables(30, 0.25):
            guard(each)
    assert len(guard(tables(1, 0)[0])) == 1


def test_without_a_miss_promise_the_cut_off_is_the_threshold(tmp_path):
    guard = surefoot.Guard.load(run(tmp_path))
    assert exported(guard, tmp_path)["cut_off"] == 0.3 and len(guard(tables(100, 0.25))) == 100
    with pytest.raises(surefoot.InputError, match=r"down to a score of 0\.3\."):
        guard(tables(100, 0.5))
