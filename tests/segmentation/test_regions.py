"""Overlapping regions, each with a sigmoid of its own, against figures that are counted directly."""

import json

import nibabel
import numpy as np
import pytest
import torch
from pixel_toys import audit, blocks, photograph, write_set
from torch import nn

import surefoot
from surefoot import Guard, InputError

REGIONS = {"whole": [1, 2], "core": [2]}


class Nested(nn.Module):
    """A logit for each region. The images' levels are 0.1, 0.5 and 0.9."""

    def __init__(self, sigmoid=False):
        super().__init__()
        self.conv, self.last = nn.Conv2d(1, 2, 1).requires_grad_(False), nn.Sigmoid() if sigmoid else nn.Identity()
        self.conv.weight[:], self.conv.bias[:] = 20, torch.tensor([-6.0, -14])

    def forward(self, images):
        return self.last(self.conv(images))


def channels(mask):
    return np.stack([np.isin(mask, values) for values in REGIONS.values()]).astype(np.uint8)


def assert_counts(results, probs, truths):
    """Compare a run's figures with those of one region's probabilities and masks, case by case."""
    dice = [2 * ((p > 0.5) & (t > 0)).sum() / ((p > 0.5).sum() + t.sum()) for p, t in zip(probs, truths, strict=True)]
    nll = -np.log(np.where(np.stack(truths), probs, 1 - np.stack(probs))).mean()
    assert (results["dice"], results["nll"]) == pytest.approx((np.mean(dice), nll), abs=1e-4)


def score(outputs, truth, task, **options):
    settings = {f"task.{key}": value for key, value in task.items()}
    return surefoot.score(outputs, truth, settings=settings, progress=False, **options)


@pytest.mark.parametrize(("number", "sigmoid", "as_channels"), [(0, False, False), (1, True, False), (1, False, True)])
def test_a_network_is_judged_on_one_region_and_its_guard_answers_for_it(tmp_path, number, sigmoid, as_channels):
    images, masks = map(torch.stack, zip(*write_set(tmp_path / "set"), strict=True))
    for case, mask in enumerate(masks if as_channels else ()):
        (tmp_path / f"set/masks/{case}.png").unlink()
        np.save(tmp_path / f"set/masks/{case}.npy", np.moveaxis(channels(mask), 0, -1))
    name = list(REGIONS)[number]
    task = {"regions": list(REGIONS) if as_channels else REGIONS, "region": name.upper()}
    results = audit(Nested(sigmoid), tmp_path / "set", task, guard="vanilla", out=tmp_path / "run")
    probs = Nested(True)(images)[:, number]
    assert_counts(results, probs.numpy(), [channels(mask)[number] for mask in masks])
    answers = Guard.load(tmp_path / "run", Nested(sigmoid))(images)
    assert answers.classes == ("background", name) and torch.equal(answers.mask.bool(), probs > 0.5)


def write_volumes(root, as_channels=False):
    """Save outputs as nnU-Net does. Returns their (cases, regions, z, y, x) probabilities, and the masks."""
    masks = np.stack([blocks(case, (4, 8, 12)) for case in range(6)])
    probs = Nested(True)(torch.from_numpy(photograph(masks)).float().view(6, 1, 32, 12)).view(6, 2, 4, 8, 12).numpy()
    for folder in ("model/outputs", "truth"):
        (root / folder).mkdir(parents=True)
    for case, mask in enumerate(masks):
        np.savez(root / f"model/outputs/{case}.npz", probabilities=probs[case])
        voxels = channels(mask) if as_channels else mask
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.eye(4)), root / f"truth/{case}.nii.gz")
    return probs, masks


@pytest.mark.parametrize("as_channels", [False, True])
def test_saved_regions_are_scored_and_the_guard_takes_all_outputs(tmp_path, as_channels):
    probs, masks = write_volumes(tmp_path, as_channels)
    outputs, task = tmp_path / "model/outputs", {"regions": list(REGIONS)} if as_channels else {}
    if not as_channels:
        labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
        (tmp_path / "model/dataset.json").write_text(json.dumps({"labels": labels, "regions_class_order": [1, 2]}))
    with pytest.raises(InputError, match=r"regions that may overlap \(whole, core\).*task\.region=whole"):
        score(outputs, tmp_path / "truth", task)
    for number, name in enumerate(REGIONS):  # into one folder, so that a cached result of the other region would show
        results = score(outputs, tmp_path / "truth", task | {"region": name}, guard="vanilla", out=tmp_path / "run")
        assert_counts(results, probs[:, number], [channels(mask)[number] for mask in masks])
    guard = Guard.load(tmp_path / "run")
    for given in (outputs, probs):
        assert np.array_equal(guard(given).mask, probs[:, 1] > 0.5)
    with pytest.raises(InputError, match="there are 2 regions"):
        guard(probs[:, :1])


def test_regions_in_memory(tmp_path):
    probs, masks = write_volumes(tmp_path)
    marks = np.stack(list(map(channels, masks)))
    for truth, regions in ((masks, REGIONS), (marks, list(REGIONS))):
        assert_counts(score(probs, truth, {"regions": regions, "region": "core"}), probs[:, 1], marks[:, 1])
    scorer = surefoot.Scorer()
    for part in (slice(None), 0):  # volumes, and flat images, which must not pass for volumes of two slices
        with pytest.raises(InputError, match="overlapping regions"):
            scorer.update(probs=probs[:, :, part], labels=marks[:, :, part])
    scorer.update(probs=probs[:, 1, None], labels=marks[:, 1])
    assert_counts(scorer.compute(), probs[:, 1], marks[:, 1])


@pytest.mark.parametrize(
    ("sigmoid", "task", "message"),
    [
        (False, {}, "overlapping regions"),
        (True, {}, "overlapping regions"),
        (False, {"region": "core"}, "task.region needs the model's regions"),
        (False, {"regions": REGIONS, "region": "cor"}, "Did you mean 'core'"),
        (False, {"regions": REGIONS | {"rim": [1]}, "region": "core"}, "a map for each of the 3 regions"),
        (False, {"regions": {"whole": [1, 4], "core": [4]}, "region": "core"}, "value 2, which is in none of the"),
        (False, {"regions": list(REGIONS), "region": "core"}, "there are 2 regions"),
    ],
)
def test_regions_are_never_guessed(tmp_path, sigmoid, task, message):
    write_set(tmp_path / "set")
    with pytest.raises(InputError, match=message):
        audit(Nested(sigmoid), tmp_path / "set", task)


def test_a_dataset_may_yield_a_channel_for_each_region(tmp_path):
    pairs = [(image, torch.from_numpy(channels(mask))) for image, mask in write_set(tmp_path)]
    images, marks = map(torch.stack, zip(*pairs, strict=True))
    dataset = torch.utils.data.TensorDataset(images, marks.float())
    results = audit(Nested(), dataset, {"regions": list(REGIONS), "region": "whole"})
    assert_counts(results, Nested(True)(images)[:, 0].numpy(), marks[:, 0].numpy())
