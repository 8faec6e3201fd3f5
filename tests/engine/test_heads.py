"""The methods that train a head, through the verbs."""

import pytest
from synthetic import read_metrics

import surefoot

HEADS = ["evidential", "learned-confidence"]


def test_heads_learn_take_suffixes_and_resume_to_the_same_figures(study_file, tmp_path, watcher):
    settings = {"methods": [*HEADS, *(f"{name}+temperature" for name in HEADS)], "shifts": "none"}
    surefoot.study(study_file, out=tmp_path / "unbroken", settings=settings)
    assert sum(title.startswith("Training") for title in watcher.take()) == 2
    metrics = read_metrics(tmp_path / "unbroken")
    for name in HEADS:
        plain, calibrated = ((each, "test", "none", "0") for each in (name, f"{name}+temperature"))
        assert metrics[*plain, "accuracy"][0] > 0.7
        assert metrics[*plain, "aurc"] == metrics[*calibrated, "aurc"]  # the head still orders the answers
    for patience in (12, 22):  # once in each training
        watcher.patience = patience
        with pytest.raises(KeyboardInterrupt):
            surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    watcher.take()
    surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    assert watcher.steps[0][0].endswith("(learned-confidence)") and watcher.steps[0][1] < 4 * 90
    assert read_metrics(tmp_path / "broken") == metrics
