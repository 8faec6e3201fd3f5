import json

import numpy as np
import pytest
import torch
from detection.scenes import results_of, squares, truth_of, written
from PIL import Image
from pixel_toys import Threshold, audit, blocks, photograph, write_set

import surefoot
from surefoot import Guard, InputError
from surefoot.cli import main

SEGMENTER = "from pixel_toys import Threshold\ndef build(): return Threshold(levels=(1.0, 2.0, 3.0), stride=2)"


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    home = tmp_path_factory.mktemp("masks")
    pairs = write_set(home / "test", [(16, 24), (20, 20), (16, 24)])
    write_set(home / "validation", seed=20)
    (home / "net.py").write_text(SEGMENTER)
    options = {"validation": home / "validation", "methods": "vanilla+temperature", "out": home / "run"}
    return home, pairs, audit(Threshold(stride=2), home / "test", {"maps": home / "maps"}, **options)


def test_masks_lie_on_the_images_grid_and_are_those_that_were_judged(segmented):
    home, pairs, results = segmented
    answers = Guard.load(home / "run", model=Threshold(stride=2))(home / "test" / "images")
    right = torch.cat([(mask == truth).flatten() for mask, (_, truth) in zip(answers.mask, pairs, strict=True)])
    confidence = torch.cat([each.flatten() for each in answers.confidence])
    assert int((confidence < 0.501).sum()) == 1  # Two classes tie in that pixel, so rounding decides it.
    assert abs(int(right.sum()) - round(results["accuracy"] * len(right))) <= 1
    assert float(confidence.mean()) == pytest.approx(results["confidence"], rel=1e-5)
    assert 0 <= answers.uncertainty[1].min() < answers.uncertainty[1].max() <= 1
    assert torch.equal(results.guard(pairs[1][0]).mask[0], answers.mask[1])
    assert "maps" not in (home / "run" / "guard" / "guard.json").read_text().replace('"maps": ""', "")


def test_predict_adds_maps_and_replaces_only_its_own(segmented, tmp_path):
    home = segmented[0]

    def predict(name):
        image, model = home / "test" / "images" / name, f"{home}/net.py:build"
        return main(["predict", str(home / "run"), str(image), "--model", model, "--maps", str(tmp_path)])

    assert predict("0.png") == predict("1.png") == predict("0.png") == 0
    for name in ("prediction/0.png", "prediction/1.png", "entropy/1.png"):
        ours, judged = (np.array(Image.open(folder / name)).astype(int) for folder in (tmp_path, home / "maps"))
        assert abs(ours - judged).max() <= name.startswith("entropy")
    (tmp_path / "prediction" / "2.png").write_text("mine")
    assert predict("2.png") == 2 and (tmp_path / "prediction" / "2.png").read_text() == "mine"


def test_a_volumes_maps_keep_its_place_in_space(tmp_path):
    nibabel, affine = pytest.importorskip("nibabel"), np.diag([2.0, 3, 4, 1])
    for case in range(2):
        mask = blocks(case, (8, 12, 4))
        for folder, voxels in (("images", photograph(mask, noise=0.01).astype(np.float32)), ("masks", mask)):
            (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(voxels, affine).to_filename(tmp_path / "set" / folder / f"{case}.nii.gz")
    (tmp_path / "net.py").write_text("from pixel_toys import Threshold\ndef build(): return Threshold(dimensions=3)")
    audit(f"{tmp_path}/net.py:build", tmp_path / "set", out=tmp_path / "run")
    arguments = tmp_path / "run", tmp_path / "set/images/1.nii.gz", "--maps", tmp_path / "maps"
    assert main(["predict", *map(str, arguments), "--model", f"{tmp_path}/net.py:build"]) == 0
    found = nibabel.load(tmp_path / "maps" / "prediction" / "1.nii.gz")
    assert np.array_equal(found.affine, affine) and np.array_equal(found.dataobj, mask)


def test_a_volumes_tensor_needs_its_axes_and_keeps_them(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    for case in range(2):
        for folder in ("images", "masks"):
            (tmp_path / folder).mkdir(exist_ok=True)
            nibabel.Nifti1Image(blocks(case, (8, 12, 4)), np.eye(4)).to_filename(tmp_path / folder / f"{case}.nii")
    torch.manual_seed(0)
    network = torch.nn.Conv3d(1, 3, 3, padding=1)
    guard = audit(network, tmp_path, guard="vanilla").guard
    voxels = torch.from_numpy(blocks(1, (8, 12, 4))).float()[None, None]
    expected = network(voxels).argmax(1)
    assert torch.equal(guard(voxels, axes="xyz").mask, expected)
    assert torch.equal(guard(tmp_path / "images/1.nii", axes="xyz").mask, expected)
    assert torch.equal(guard(voxels.transpose(2, 4), axes="zyx").mask, expected.transpose(1, 3))
    with pytest.raises(InputError, match="nibabel"):
        guard(voxels)


def test_a_guard_of_probability_maps_takes_new_ones(tmp_path):
    masks = torch.from_numpy(np.stack([blocks(seed, (8, 8)) for seed in range(10)]))
    probs = Threshold()(torch.from_numpy(photograph(masks.numpy())).float()[:, None]).softmax(1).detach()
    surefoot.score(probs, masks, out=tmp_path / "run")
    guard = Guard.load(tmp_path / "run")
    np.savez(tmp_path / "new.npz", probabilities=probs[3].numpy())
    assert torch.equal(guard(probs).mask, probs.argmax(1))
    torch.testing.assert_close(guard(tmp_path / "new.npz").confidence[0], guard(probs).confidence[3])
    with pytest.raises(InputError, match="3 classes"):
        guard(probs[:, :2])


def find_squares(images):
    found = []
    for image in images:
        rows, columns = (image.amax(0) > 0.5).nonzero().T
        corners = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if len(rows) else []
        score, label = [0.5 + float(corners[0][0]) / 100] if corners else [], [int(image.sum((1, 2)).argmax() == 1)]
        found.append({"boxes": torch.tensor(corners).view(-1, 4), "scores": score, "labels": label[: len(score)]})
    return found


def test_boxes_are_in_the_source_images_pixels(tmp_path):
    options = {"size": (24, 32), "classes": ["red", "green"], "shifts": "none", "progress": False}
    surefoot.audit(find_squares, squares(tmp_path / "set"), out=tmp_path / "run", **options)
    guard = Guard.load(tmp_path / "run", model=find_squares)
    answers = guard([tmp_path / "set" / "2.png", Image.new("RGB", (9, 9))])
    assert answers.boxes[0].round(decimals=3).tolist() == [[14, 10, 30, 26]] and len(answers.boxes[1]) == 0
    assert answers.name == ["red", ""]
    with pytest.raises(InputError, match="--json"):
        guard.export(tmp_path / "a.onnx")


def test_a_guard_of_saved_boxes_agrees_with_its_exported_table(tmp_path):
    random, place = np.random.default_rng(0), [0, 0, 10, 10]
    scores = random.uniform(0.3, 1, 200).tolist()
    objects = [(n, (3, 7)[n % 2], place) for n, score in enumerate(scores) if random.random() < score**0.5]
    truth = written(tmp_path / "truth.json", truth_of(objects, 200, [(3, "cat"), (7, "dog")]))
    saved = written(tmp_path / "boxes.json", results_of((n, (3, 7)[n % 2], place, s) for n, s in enumerate(scores)))
    surefoot.score(saved, truth, out=tmp_path / "run")
    guard, raw = Guard.load(tmp_path / "run"), torch.linspace(0.99, 0.01, 50)
    answers = guard([{"boxes": torch.tensor([place] * 50), "scores": raw, "labels": [7] * 50}])
    assert set(answers.name) == {"dog"} and guard(saved).name[:2] == ["cat", "dog"]
    with pytest.raises(InputError, match="number classes differently"):
        guard(written(tmp_path / "text" / "a.txt", "3 0.9 0 0 10 10").parent)
    assert main(["export", str(tmp_path / "run"), "--json", str(tmp_path / "table.json")]) == 0
    table = json.loads((tmp_path / "table.json").read_text())
    dog, score = table["classes"][1], answers.score[0]
    assert dog["labels"] == [7] and len(score) == (raw >= dog["show_from"]).sum()
    assert 0 < answers.accepted[0].sum() < len(score) and torch.equal(answers.accepted[0], score >= dog["accept_from"])
    np.testing.assert_allclose(np.interp(score, table["scores"], dog["confidence"]), answers.confidence[0], atol=2e-3)
