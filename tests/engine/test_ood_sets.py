"""A study's out-of-distribution sets: some classes only, optional, and fetched."""

import pytest
from synthetic import write_folders

import surefoot
from surefoot.engine.study_file import read_study


def run(study_file, **table):
    return surefoot.study(study_file, settings={"methods": "vanilla", "shifts": "none", "data.ood.new": table}).findings


def test_only_the_listed_classes_are_unknown(study_file, tmp_path, watcher):
    folder = write_folders(tmp_path / "other", per_class=4, seed=2)
    for number, name in enumerate(sorted(folder.iterdir())):
        name.rename(folder / f"{number:05}")
    assert run(study_file, path="other", classes=[0, 2]).images["new"] == 8
    with pytest.raises(surefoot.InputError, match="'7'"):
        run(study_file, path="other", classes=[7])
    with pytest.raises(surefoot.InputError, match="Did you mean 'classes'"):
        run(study_file, path="other", clases=[0])


def test_a_missing_set_is_an_error_unless_it_is_optional(study_file, watcher):
    findings = run(study_file, path="absent*", optional=True)
    assert "new" not in findings.ood
    assert any("'new' was left out" in note for note in findings.notes)
    with pytest.raises(surefoot.InputError, match="does not exist"):
        run(study_file, path="absent")


def test_a_set_is_fetched_only_when_no_folder_is_given(study_file, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.data.download.fetch", lambda name: tmp_path / "cache" / name)
    table = {"data.ood.digits": {"path": "MNIST", "download": "mnist"}}
    assert read_study(study_file, None, table).data.ood["digits"].path == str(tmp_path / "cache/mnist")
    assert read_study(study_file, tmp_path, table).data.ood["digits"].path == str(tmp_path / "MNIST")
