"""Saved maps give the same results whether each core takes an image of its own or not."""

import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from pixel_toys import blocks, save

import surefoot
from surefoot.core.cores import side_by_side
from surefoot.tasks.segmentation.saved.arrays import SavedArray


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr("surefoot.engine.store._FEWEST_VALUES", 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def saved(tmp_path):
    """Overconfident maps, of which every third is larger, and whose top rows are void."""
    (tmp_path / "logits").mkdir()
    for number in range(24):
        mask = blocks(number, (32, 24) if number % 3 == 2 else (16, 24))
        noise = np.random.default_rng(number).normal(size=(3, *mask.shape))
        np.savez(tmp_path / f"logits/{number:02}.npz", logits=5 * (2 * np.moveaxis(np.eye(3)[mask], -1, 0) + noise))
        mask[:2] = 255
        save(tmp_path / f"masks/{number:02}.png", mask)
    return tmp_path / "logits", tmp_path / "masks"


def figures(results):
    metrics = ((key, each.metrics) for key, each in results.findings.evaluations.items())
    return {(key, name): each.value for key, found in metrics for name, each in found.items()}


def test_the_figures_and_the_guard_are_those_of_one_image_at_a_time_with_divided_maps(saved, monkeypatch):
    threads, read = set(), SavedArray.logits

    def noting_the_thread(*arguments, **options):
        threads.add(threading.current_thread().name)
        return read(*arguments, **options)

    monkeypatch.setattr(SavedArray, "logits", noting_the_thread)
    monkeypatch.setattr("surefoot.engine.store._MOST_VALUES", 10_000)  # the larger maps wait for their turn
    sites = saved[0].with_name("sites.csv")
    sites.write_text("file,site\n" + "".join(f"{number:02}.png,{'ab'[number % 2]}\n" for number in range(24)))
    run = partial(surefoot.score, *saved, max_miss=0.2, by="site", metadata=sites)
    quick = run()
    assert any(name.startswith("surefoot") for name in threads)
    monkeypatch.setattr("surefoot.engine.store.BatchPredictions.undivided", lambda found, each: found.final(each))
    with surefoot.no_fast_paths():
        plain = run()
    assert "temperature" in quick.findings.guard.method
    assert figures(quick) == pytest.approx(figures(plain), abs=1e-5, nan_ok=True)
    ours, theirs = (each.guard(saved[0] / "00.npz") for each in (quick, plain))
    assert np.array_equal(ours.accepted[0], theirs.accepted[0])
    assert float(ours.expected_dice[0]) == pytest.approx(float(theirs.expected_dice[0]), abs=1e-5)


def test_a_users_metric_is_given_the_calibrated_maps(saved):
    surefoot.register_metric("top")(lambda probs: probs.amax(1))
    values = {(row["method"], row["metric"]): row["value"] for row in surefoot.score(*saved).rows()}
    assert values["vanilla+temperature", "top"] == pytest.approx(values["vanilla+temperature", "confidence"], abs=1e-5)
    assert values["vanilla+temperature", "top"] < values["vanilla", "top"] - 0.01


def test_a_faulty_file_is_named(saved):
    np.savez(saved[0] / "13.npz", logits=np.full((3, 16, 24), np.nan))
    with pytest.raises(surefoot.InputError, match=r"13\.npz.*NaN"):
        surefoot.score(*saved)


def test_steps_are_taken_in_order_and_none_after_a_failure():
    taken = []

    def work(item):
        time.sleep(0.002 * (item % 3 == 0))
        return [partial(taken.append, item + 0 // (item - 12))]

    with pytest.raises(ZeroDivisionError):
        list(side_by_side(work, range(20)))
    assert taken == list(range(12))
