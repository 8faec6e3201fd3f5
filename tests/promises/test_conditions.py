"""Promises under the conditions of --promise-on. Each guard is then tried on fresh data, by counting done here."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import logits_and_labels
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot.cli import main
from surefoot.conformal.conditions import Labelled, Mixture, certify_on
from surefoot.conformal.promises import ErrorPlan, ScoredAnswers
from surefoot.engine import runs


def drawn(rng, count, floor=0.0, slope=0.0, top=1.0):
    """Scores are uniform up to `top`, and an answer is wrong with the chance floor + slope (1 - score)."""
    scores = top * rng.random(count)
    doubt = floor + slope * (1 - scores)
    return ScoredAnswers(scores, rng.random(count) < doubt, doubt, np.arange(count), np.ones(count), count, True)


def labelled(rng, **world):
    return Labelled(drawn(rng, 500, **world), drawn(rng, 1500, **world), scale=3)


def test_all_that_is_promised_holds_together_in_95_per_cent():
    rng, level, trials, untrue, kept, answered = np.random.default_rng(0), 0.08, 1000, 0, [], []
    for _ in range(trials):
        clean = labelled(rng, slope=0.2)
        others = [labelled(rng, slope=0.25), Mixture(clean, labelled(rng, floor=1, top=0.55), 0.15)]
        others += [labelled(rng, floor=0.081), labelled(rng, floor=0.5)]  # just out of reach, and hopeless
        (threshold, bound), outcomes = certify_on(ErrorPlan(clean.rest, level), clean, others)
        known, unknown = 0.85 * (share := 1 - max(threshold, 0)), 0.15 * max(0, 1 - max(threshold, 0) / 0.55)
        errors = [0.1 * share, 0.125 * share, (known * 0.1 * share + unknown) / (known + unknown), 0.081, 0.5]
        bounds = [bound, *(each.bound for each in outcomes)]
        untrue += any(own is not None and error > own for error, own in zip(errors, bounds, strict=True))
        kept.append([own == level for own in bounds])
        answered.append(share)
    assert untrue <= 0.05 * trials
    assert np.mean(kept, 0)[:3].min() > 0.5
    assert np.mean(answered) > 0.3  # of the 0.5 that an oracle would, although one condition fails its test
    assert np.mean(kept, 0)[3:].max() < 0.05


@pytest.mark.parametrize("single", [True, False])
def test_the_bound_on_a_mixture_covers_its_error(single):
    rng, thresholds = np.random.default_rng(0), np.array([0.6, 0.3])

    def answers(count, **world):
        """Where they are not single, half of the images have no answer, and the others two that fail together."""
        one = drawn(rng, count if single else count // 2, **world)
        if single:
            return one
        twice = (each.repeat(2) for each in (one.scores, one.wrong, one.doubt, one.groups, one.weights / 2))
        return ScoredAnswers(*twice, one.count, False, np.ones(count), np.ones(count))

    def mixture():
        known, unknown = answers(400, floor=0.03), answers(100, floor=1, top=0.7)
        return Mixture(Labelled(known, known, 1), Labelled(unknown, unknown, 1), 0.15)

    bounds = np.array([mixture().bounds(thresholds, 0.05) for _ in range(1000 if single else 60)])
    known, unknown = 0.85 * (1 - thresholds), 0.15 * (1 - thresholds / 0.7)
    errors = (0.03 * known + unknown) / (known + unknown)
    assert (bounds < errors).mean(0).max() <= 0.05
    assert (np.median(bounds, 0) < errors + (0.1 if single else 0.25)).all()


def strangers(count, seed):
    return 2 * torch.randn(count, 5, generator=torch.Generator().manual_seed(100 + seed))


def sure_outputs(count, seed):
    logits = 6 * torch.randn(count, 5, generator=(generator := torch.Generator().manual_seed(seed)))
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def error_among_strangers(guard):
    logits, labels = sure_outputs(17_000, 1)
    known, unknown = guard(logits), guard(strangers(3000, 1)).accepted.sum()
    return ((known.accepted & (known.label != labels)).sum() + unknown) / (known.accepted.sum() + unknown)


def test_a_promise_on_unknown_images_holds_and_one_without_says_what_they_do():
    options = {"ood": {"strangers": strangers(1200, 0)}, "max_error": 0.08}
    plain, asked = (surefoot.score(*sure_outputs(3000, 0), **options, promise_on=on) for on in (None, "strangers"))
    said = plain.estimate("mixed_error", "guard", dataset="strangers")
    assert 0.08 < said.low < error_among_strangers(plain.guard) < said.high
    assert f"{said.value:.1%} with 15% unknown images like “strangers”" in plain.verdict
    assert error_among_strangers(asked.guard) <= 0.08
    assert "also with 15% unknown images like “strangers”" in asked.guard.promise
    assert not asked.failed
    lost = plain.estimate("answered", "guard").value - asked.estimate("answered", "guard").value
    assert asked.findings.guard.promises[0].conditions[0].cost == pytest.approx(lost, abs=0.05)
    assert asked.findings.images["strangers"] == 300  # the other 900 certified it


NETWORK = nn.Sequential(nn.Flatten(), nn.Linear(4, 4))
NETWORK[1].weight.data, NETWORK[1].bias.data = 24 * torch.eye(4), torch.zeros(4)
USUAL = {"mean": 0, "std": 1, "progress": False, "methods": "vanilla,vanilla+temperature"}


def photos(count, seed, noise=0.0):
    """Images of four pixels, whose class is likeliest to be that of the brightest."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 1, 2, 2, generator=generator)
    labels = torch.multinomial((24 * images.flatten(1)).softmax(1), 1, generator=generator)[:, 0]
    return (images + noise * torch.randn(images.shape, generator=generator)).clamp(0, 1), labels


def fresh_error(guard, noise):
    images, labels = photos(20_000, 9, noise)
    answers = guard(images)
    return (answers.label != labels)[answers.accepted].double().mean()


def test_a_shift_is_promised_at_each_strength_that_can_be_had_and_the_others_are_named(tmp_path):
    options = {"max_error": 0.08, "shifts": {"noise": [0.05, 0.1, 1]}, **USUAL}
    data = TensorDataset(*photos(2000, 0))
    plain = surefoot.audit(NETWORK, data, **options)
    asked = surefoot.audit(NETWORK, data, promise_on="noise", out=tmp_path / "run", **options)
    assert fresh_error(asked.guard, 0.1) <= 0.08 < fresh_error(plain.guard, 0.1)
    assert "also under noise 0.05 or 0.1." in asked.guard.promise
    assert "cannot be promised under noise 1" in asked.verdict
    assert f"It accepts {asked.estimate('answered', 'guard').value:.1%} of images" in asked.verdict
    assert "only if it names such images" in str(asked.guard.survey(asked.guard(photos(500, 9, 1)[0])))
    assert len(asked.failed) == 1
    verdict = json.loads((tmp_path / "run" / "verdict.json").read_text())
    assert not verdict["action"]["deploy"]
    assert [each["kept"] for each in verdict["guard"]["promises"][0]["conditions"]] == [True, True, False]
    assert surefoot.Results.load(tmp_path / "run").findings.guard == asked.findings.guard


def test_shifted_copies_of_fitted_images_never_certify(monkeypatch):
    seen, run = [], runs.run_experiment
    monkeypatch.setattr(runs, "run_experiment", lambda sets, builder: seen.append(sets.splits) or run(sets, builder))
    night = {"night": TensorDataset(*photos(1600, 0, noise=0.1))}
    options = {"shifted": night, "promise_on": ["night"], "max_miss": {1: 0.05}, "shifts": "none", **USUAL}
    results = surefoot.audit(NETWORK, TensorDataset(*photos(1600, 0)), **options)
    (splits,) = seen
    (certifying,) = splits.reserved_sets.values()
    assert set(certifying.ids) == set(splits.reserved.ids)
    assert set(splits.shifted["night"].ids) == set(splits.unreserved.ids)
    assert results.findings.guard.promises[0].kept
    images, labels = photos(20_000, 9, noise=0.1)
    answers = results.guard(images)
    assert (answers.accepted & (answers.label != 1))[labels == 1].double().mean() <= 0.05


def test_shifted_copies_in_other_folders_keep_the_groups_of_their_originals(tmp_path, monkeypatch):
    seen, run = [], runs.run_experiment
    monkeypatch.setattr(runs, "run_experiment", lambda sets, builder: seen.append(sets.splits) or run(sets, builder))
    (images, labels), rows = photos(200, 0), ["file,label,patient"]
    for number, (image, label) in enumerate(zip((255 * images[:, 0]).byte().numpy(), labels.tolist(), strict=True)):
        for name, pixels in ((f"images/{number}.png", image), (f"night/{label}/{number}.bmp", image // 2)):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name)
        rows.append(f"images/{number}.png,{label},{number // 10}")
    (tmp_path / "test.csv").write_text("\n".join(rows))
    options = {"shifted": tmp_path / "night", "promise_on": "night", "max_error": 0.3, "shifts": "none", **USUAL}
    surefoot.audit(NETWORK, tmp_path / "test.csv", **options)
    (splits,) = seen
    (certifying,) = splits.reserved_sets.values()
    assert sorted(certifying.groups) == sorted(splits.reserved.groups)
    assert sorted(splits.shifted["night"].groups) == sorted(splits.unreserved.groups)


def sites(count, seed):
    """A fifth of the images are from a site where the model is far too sure."""
    logits, labels = sure_outputs(count, seed)
    poor = torch.arange(count) % 5 == 0
    drawn_again = torch.multinomial((logits / 2).softmax(1), 1, generator=torch.Generator().manual_seed(seed))[:, 0]
    return logits, drawn_again.where(poor, labels), np.where(poor, "rural", "city")


def test_a_promise_holds_within_every_slice(tmp_path, capsys):
    logits, labels, site = sites(6000, 0)
    np.savez(tmp_path / "saved.npz", logits=logits, labels=labels, site=site)
    command = ["score", str(tmp_path / "saved.npz"), "--by", "site", "--max-error", "0.1", "--out"]
    assert main([*command, str(tmp_path / "plain")]) == 0
    assert main([*command, str(tmp_path / "asked"), "--promise-on", "site"]) == 0
    assert "in each of the 2 slices by site" in " ".join(capsys.readouterr().out.split())
    logits, labels, site = sites(50_000, 1)
    errors = []
    for run in ("plain", "asked"):
        answers = surefoot.Guard.load(tmp_path / run)(logits)
        errors.append((answers.label != labels)[answers.accepted & torch.tensor(site == "rural")].double().mean())
    assert errors[1] <= 0.1 < errors[0]


def masks(count, seed, sharpness=6):
    """The logits of small masks, and the truth. The lower the sharpness, the less sure they are."""
    generator = torch.Generator().manual_seed(seed)
    odds = sharpness * torch.randn(count, 1, 8, 8, generator=generator)
    return torch.cat([0 * odds, odds], 1), torch.bernoulli(odds[:, 0].sigmoid(), generator=generator).long()


@pytest.mark.parametrize("options", [{}, {"min_dice": 0.8}])
def test_pixels_and_whole_masks_are_promised_among_unknown_images(options):
    unknown = {"blank": masks(50, 1, sharpness=0.5)[0]}
    results = surefoot.score(
        *masks(100, 0), ood=unknown, max_error=0.2, promise_on="blank", methods="vanilla", **options
    )
    assert results.findings.guard.promises[0].kept
    (logits, truth), strange = masks(170, 2), results.guard(masks(30, 3, sharpness=0.5)[0])
    answers = results.guard(logits)
    if options:
        dice = 2 * (answers.label * truth).sum((1, 2)) / (answers.label + truth).sum((1, 2))
        wrong, accepted, let_through = dice < 0.8, answers.image_accepted, strange.image_accepted.sum()
    else:
        wrong, accepted, let_through = answers.label != truth, answers.accepted, strange.accepted.sum()
    assert ((wrong & accepted).sum() + let_through) / (accepted.sum() + let_through) <= 0.2
    assert accepted.float().mean() > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"promise_on": "strangers"}, "needs --max-error or --max-miss"),
        ({"promise_on": "strangers", "max_miss": {1: 0.1}}, "needs --max-error, since"),
        ({"promise_on": "night", "max_error": 0.1}, "names no --ood set or --by column. This run has strangers"),
        ({"promise_on": "noise", "max_error": 0.1}, "Shifts need the model"),
        ({"promise_on": "strangers", "max_error": 0.1}, "too few"),
    ],
)
def test_bad_conditions_are_refused(options, message):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.score(*logits_and_labels(50), ood={"strangers": strangers(1, 0)}, **options)
