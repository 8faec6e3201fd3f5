"""Saved guards on data that their run never saw: a quick part of benchmarks/fresh_data.py, and its worst cases."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from synthetic import colour_net, write_folders
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import surefoot


@pytest.fixture
def benchmark_code(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("fresh_data")


def audit(world, count, seed=0, network=None, **options):
    images, labels = world.labelled(count, world.present or world.classes, torch.Generator().manual_seed(seed))
    usual = {"mean": 0, "std": 1, "shifts": "none", "progress": False, "methods": "vanilla,vanilla+temperature"}
    return surefoot.audit(network or world.network, TensorDataset(images, labels), **usual | options), images


def test_a_promise_that_fails_on_the_reserve_does_not_flatter_the_error():
    """Such a guard keeps the threshold at which the unreserved images did best. Alone, they show half of the error."""
    random, reported, reserving = np.random.default_rng(0), [], {"guard.reserve": 0.75}
    for _ in range(25):
        logits = np.column_stack([np.zeros(400), random.normal(0, 5, 400)])
        labels = logits.argmax(1) ^ (random.random(400) < 0.04)  # so the true error is 4% at every threshold
        findings = surefoot.score(logits, labels, max_error=0.01, methods="vanilla", settings=reserving).findings
        assert findings.guard.reserved and not findings.guard.promises[0].kept
        reported.append(findings.estimate("answered_error", "guard").value)
    assert np.mean(reported) == pytest.approx(0.04, abs=0.007)


def test_a_promise_on_misses_that_fails_on_the_reserve_does_not_flatter_them():
    """The threshold then lies under the few unreserved positives, of which it misses none by construction."""
    random, reported, real, options = np.random.default_rng(0), [], [], {"settings": {"guard.reserve": 0.75}}
    for _ in range(15):
        labels = np.append(np.arange(300) % 25 == 0, np.ones(300)).astype(int) * 2  # the last 300 are new positives
        labels[1:300:25] = 1
        logits = random.normal(0, 1, (600, 3)) + np.eye(3)[labels] + [3, 0, 0]
        run = surefoot.score(logits[:300], labels[:300], max_miss={"2": 0.05}, methods="vanilla", **options)
        answers = run.guard(logits[300:])
        reported.append(run.findings.estimate("missed:2", "guard").value)
        real.append(float((answers.accepted & (answers.label != 2)).double().mean()))
    assert np.mean(real) > 0.1 and np.nanmean(reported) == pytest.approx(np.mean(real), abs=0.07)


def test_a_guard_whose_promise_failed_is_still_measured_on_the_shifted_copies(tmp_path):
    photos, night = (write_folders(tmp_path / name, 30) for name in ("photos", "night"))
    for file in night.rglob("*.png"):
        Image.open(file).point(lambda value: value * 0.9).save(file)
    options = {"methods": "vanilla", "shifts": "none", "max_error": 0.001, "promise_on": "night", "progress": False}
    run = surefoot.audit(colour_net(), photos, shifted={"night": night}, mean=0, std=1, **options)
    assert not run.findings.guard.promises[0].kept
    assert run.estimate("answered", "guard", shift="night", strength=1).value > 0


def test_a_shifted_set_is_not_measured_on_the_images_that_chose_a_failed_promise_s_threshold():
    generator = torch.Generator().manual_seed(0)

    def images(count):
        pixels = torch.rand(count, 3, 1, 1, generator=generator)
        return TensorDataset(
            pixels, torch.multinomial((5 * pixels.flatten(1)).softmax(1), 1, generator=generator)[:, 0]
        )

    network = nn.Sequential(nn.Flatten(), nn.Linear(3, 3, bias=False)).requires_grad_(False)
    network[1].weight.copy_(5 * torch.eye(3))
    options = {"methods": "vanilla", "shifts": "none", "max_error": 0.01, "promise_on": "night", "progress": False}
    run = surefoot.audit(network, images(300), shifted={"night": images(407)}, mean=0, std=1, **options)
    assert not run.findings.guard.promises[0].kept_on_clean
    assert "277 of the 407 images of “night” were reserved" in run.verdict
    accepted = 277 * run.estimate("answered", "guard", shift="night", strength=1).value
    assert 0 < accepted < 277 and accepted == pytest.approx(round(accepted), abs=1e-3)


def test_an_error_at_the_level_itself_is_not_blamed_on_too_few_images():
    labels = np.arange(2000) % 2
    logits = 3.0 * np.eye(2)[labels ^ (np.arange(2000) < 198)]  # all answers are equally sure, and 9.9% are wrong
    run = surefoot.score(logits, labels, max_error=0.1, methods="vanilla")
    assert run.findings.guard.promises[0].needed is None
    assert "labelled images" not in run.verdict


def test_reported_intervals_hold_what_the_saved_guard_does(benchmark_code):
    regimes = [
        "100 classes, 1 each, unknowns",
        "10 classes, 6 each, unknowns",
        "20 classes, 8 missing",
        "10 classes, 3 each in 10 copies, promise",
        "logits, rare class, promises",
        "logits, uneven groups, promise",
        "logits, uneven groups, validation, promise",
        "masks, 100 images, promises",
        "boxes, crowded, promise",
    ]
    outcomes = [benchmark_code.check(regime, range(2)) for regime in regimes]
    covered = np.concatenate([each.covered(name) for each in outcomes for name in each.figures])
    assert len(covered) > 80
    assert covered.mean() >= 0.9
    assert min(gain for each in outcomes for gain in each.auroc_gains) > -0.01
    assert all(real <= bound + 0.03 for each in outcomes for pairs in each.promises.values() for bound, real in pairs)


def test_a_few_mistakes_cannot_show_that_shift_aware_is_harmless(benchmark_code):
    # On this seed both methods rank the held-out mistakes alike, and shift-aware ranks fresh ones far worse.
    assert benchmark_code.check("10 classes, 3 each in 10 copies, promise", [218]).auroc_gains[0] > -0.01


@pytest.mark.parametrize(("classes", "per_class", "present"), [(200, 1, None), (70, 3, None), (40, 12, 24)])
def test_shift_aware_learns_nothing_from_which_class_was_left_out(benchmark_code, classes, per_class, present):
    world = benchmark_code.Images(classes, per_class, present, fresh=4000)
    method = "vanilla+shift-aware"
    results, _ = audit(world, (present or classes) * per_class, methods=["vanilla", method], guard=method)
    fresh = world.apply(results.guard)[1]
    bare = benchmark_code.roc_auc_score(fresh.bare_right, fresh.bare_confidence)
    assert benchmark_code.roc_auc_score(fresh.right, fresh.confidence) > bare - 0.02
    assert results.estimate("auroc", method).value < results["auroc"] + 0.03
    assert fresh.accepted[fresh.right].mean() > 0.6


def test_a_class_that_the_run_lacks_is_neither_unfamiliar_nor_avoided(benchmark_code):
    world = benchmark_code.Images(20, 60, present=12)
    results, _ = audit(world, 720, methods="vanilla,vanilla+auto")
    images, labels = world.labelled(4000, 20, torch.Generator().manual_seed(1))
    answers, lacking = results.guard(images), labels >= 12
    assert torch.equal(answers.label, world.network(images).argmax(1))
    assert answers.unfamiliar[lacking].float().mean() < 0.05
    assert answers.accepted[lacking].float().mean() > answers.accepted[~lacking].float().mean() - 0.1


def test_unknown_images_are_measured_with_the_guard_that_is_saved(benchmark_code):
    world = benchmark_code.Images(10, 6)
    unknown = world.unknown(121, torch.Generator().manual_seed(1))
    results, _ = audit(world, 60, ood={"strangers": TensorDataset(unknown)})
    answers = results.guard(unknown)
    for name, found in (("unfamiliar", answers.unfamiliar), ("answered", answers.accepted)):
        assert results.estimate(name, "guard", dataset="strangers").value == pytest.approx(found.double().mean().item())
    assert answers.unfamiliar.any()


def test_the_calibration_images_are_recognised_and_are_not_their_own_neighbours(benchmark_code):
    world = benchmark_code.Images(10, 40)
    results, images = audit(
        world, 400, guard="vanilla+temperature+gate", max_error=0.1, settings={"guard.reserve": 0.3}
    )
    fresh = world.labelled(2000, 10, torch.Generator().manual_seed(1))[0]
    own, new = results.guard(images), results.guard(fresh)
    assert own.novelty.median() == pytest.approx(new.novelty.median().item(), abs=0.5)
    assert own.accepted.float().mean() == pytest.approx(new.accepted.float().mean().item(), abs=0.06)
    assert "280 of these 400 images are the guard's own calibration images" in str(results.guard.survey(own))
    assert "own calibration images" not in str(results.guard.survey(new))


def test_the_error_threshold_is_on_the_confidence_unless_a_score_is_named(benchmark_code):
    world = benchmark_code.Images(10, 60)
    fresh = world.labelled(2000, 10, torch.Generator().manual_seed(1))[0]

    def overlap(**options):
        answers = audit(world, 600, max_error=0.05, **options)[0].guard(fresh)
        unsure = ~answers.accepted & ~answers.unfamiliar
        return answers.confidence[unsure].max() - answers.confidence[answers.accepted].min()

    assert overlap() <= 0 < overlap(guard="vanilla+temperature+gate")


def smooth_images(count, side):
    coarse = torch.rand(count, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    return functional.interpolate(coarse, (side, side), mode="bilinear")


@pytest.mark.parametrize("pooling", [1, 4])
def test_a_guard_keeps_no_image_where_the_features_are_pixels(tmp_path, pooling):
    torch.manual_seed(0)
    images = smooth_images(300, 48)
    network = nn.Sequential(nn.AvgPool2d(pooling), nn.Flatten(), nn.Linear((48 // pooling) ** 2, 3))
    network[2].weight.data *= 10
    network[2].bias.data = -network[2].weight.data.sum(1) / 2
    dataset = TensorDataset(images, torch.multinomial(network(images).softmax(1), 1)[:, 0])
    options = {"mean": 0, "std": 1, "shifts": "none", "progress": False}
    results = surefoot.audit(network, dataset, out=tmp_path / "run", methods="vanilla,shift-aware", **options)
    pixels = network[:2](images)
    (file,) = (tmp_path / "run" / "guard").glob("stages-*")
    stored = [each for each in load_file(file).values() if each.shape[1:] == pixels.shape[1:]]
    likeness = torch.corrcoef(torch.cat([pixels, *stored]))[:300, 300:]
    assert 0 < likeness.abs().max() < 0.8
    assert results.guard(torch.eye(48)[None, None]).unfamiliar.all()
    with pytest.raises(surefoot.InputError, match="images can be read back"):
        surefoot.audit(network, dataset, methods="vanilla", guard="vanilla+knn", **options)


def test_auto_deploys_the_calibrator_that_its_figures_are_of():
    for seed in range(6):
        generator = torch.Generator().manual_seed(seed)
        odds = 2 * torch.randn(300, generator=generator)
        labels = torch.bernoulli((odds + 0.35).sigmoid(), generator=generator).long()
        results = surefoot.score(torch.stack([0 * odds, 2 * odds], 1), labels, methods="vanilla,temperature,auto")
        label = results.findings.methods[2].fitted
        same = results.estimate("nll", "vanilla+auto").value == results.estimate("nll", "vanilla+temperature").value
        assert same == label.startswith("chose temperature:")


def test_a_detectors_guard_keeps_its_calibrator_under_a_limit_on_misses(benchmark_code, tmp_path):
    world = benchmark_code.Boxes(80, crowded=0.15, fresh=300)
    for seed in range(3):
        plain, limited = (
            world.run(seed, False, tmp_path / f"{name}{seed}", **options)
            for name, options in (("plain", {}), ("limited", {"max_miss": 0.2}))
        )
        assert {"platt", "isotonic"} & set(limited.method.split("+"))
        answered = [world.apply(each)[0].accepted.mean() for each in (plain, limited)]
        assert answered[1] == pytest.approx(answered[0], abs=0.15)


def test_one_close_mistake_among_few_images_does_not_make_the_guard_certain():
    logits = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) / 4 + torch.tensor([1.5, 0, 0])
    logits[0] = torch.tensor([1.0, 1.02, 0])
    results = surefoot.score(logits, torch.zeros(20, dtype=torch.long))
    assert surefoot.fit_temperature(logits, torch.zeros(20, dtype=torch.long)) < 0.3
    assert results.guard(logits).confidence.tolist() == pytest.approx(logits.softmax(1).amax(1).tolist())
    assert "swaps" not in results.verdict
