"""No map is replaced unasked."""

import numpy as np
import pytest
import torch
from PIL import Image
from pixel_toys import Threshold, audit, write_set

from surefoot import InputError
from surefoot.cli import main


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("maps")
    for seed, name in enumerate("AB"):
        write_set(home / name, [(8, 8)] * 6, seed=10 * seed)
    (home / "net.py").write_text("from pixel_toys import Threshold as build")
    audit(f"{home}/net.py:build", home / "A", guard="vanilla", out=home / "run")
    audit(f"{home}/net.py:build", home / "A", guard="vanilla+temperature", out=home / "other")
    return home


def predict(home, maps, *images, run="run", flags=()):
    paths = [str(home / each) for each in (run, *images)]
    return main(["predict", *paths, "--model", f"{home}/net.py:build", "--maps", str(maps), *flags])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_another_image_of_the_same_name_is_refused_before_anything_is_written(home, tmp_path, capsys):
    assert predict(home, tmp_path, "A/images/1.png") == 0
    before = contents(tmp_path)
    assert predict(home, tmp_path, "B/images") == 2
    assert contents(tmp_path) == before and "--overwrite" in capsys.readouterr().err
    assert predict(home, tmp_path, "B/images", flags=["--overwrite"]) == 0
    image = torch.from_numpy(np.array(Image.open(home / "B/images/1.png")))[None] / 255
    assert np.array_equal(Image.open(tmp_path / "prediction/1.png"), Threshold()(image).argmax(0))


def test_an_edited_map_and_another_guards_map_are_kept(home, tmp_path):
    assert predict(home, tmp_path, "A/images") == predict(home, tmp_path, "A/images") == 0
    assert predict(home, tmp_path, "A/images", run="other") == 2
    Image.new("L", (8, 8)).save(tmp_path / "prediction/1.png")
    before = contents(tmp_path)
    assert predict(home, tmp_path, "A/images") == 2
    assert contents(tmp_path) == before


def test_a_run_does_not_remove_the_maps_of_predict(home, tmp_path):
    assert predict(home, tmp_path, "B/images") == 0
    before = contents(tmp_path)
    with pytest.raises(InputError, match="written by predict"):
        audit(Threshold(), home / "A", {"maps": tmp_path})
    assert contents(tmp_path) == before
