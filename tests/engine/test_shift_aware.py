"""`+shift-aware`: the stage on a world with a known answer, and the engine's holding out."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot.calibration.shift_aware import ShiftAware
from surefoot.calibration.temperature import Temperature
from surefoot.core.errors import InputError
from surefoot.core.predictions import LabelledPredictions
from surefoot.engine import held_out


def world(count, classes, noises, seed):
    """Family f adds noises[f] to Gaussian classes. The logits are Bayes's for family 0, and do not know of the rest."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator).repeat(len(noises))
    families = torch.arange(len(noises)).repeat_interleave(count)
    features = torch.randn(len(labels), classes + 60, generator=generator) * torch.tensor(noises)[families, None]
    features += 3 * nn.functional.one_hot(labels, classes + 60)
    blocks, downsampled = torch.arange(len(labels)) % count % 50, torch.rand(len(labels), 49, generator=generator)
    rows = LabelledPredictions(3 * features[:, :classes], labels=labels, blocks=blocks, seeds=blocks)
    return replace(rows, features=features[:, None], downsampled=downsampled, shift_family=families)


def overconfidence(stage, rows):
    confidence, answers = stage.apply(rows).logits.softmax(1).max(1)
    assert torch.equal(answers, rows.logits.argmax(1))
    return float(confidence.mean() - (answers == rows.labels).float().mean())


@pytest.mark.parametrize("classes", [2, 40])
def test_it_is_calibrated_on_clean_rows_and_at_a_noise_that_it_never_saw(classes):
    rows = world(1500, classes, [1, 1.5, 3], 0)
    stage, plain = ShiftAware().fitted_to(rows), Temperature().fitted_to(rows.select(rows.shift_family == 0))
    clean, noisy = (world(5000, classes, [noise], 1) for noise in (1.0, 2.2))
    assert abs(overconfidence(stage, clean)) < 0.025
    assert abs(overconfidence(stage, noisy)) < 0.05 < 0.1 < overconfidence(plain, noisy)


def test_a_family_that_is_left_out_has_no_say():
    rows = world(200, 3, [1, 2, 3], 0)
    _, without = ShiftAware().fitted_without(rows, [2])
    absent = ShiftAware().fitted_to(rows.select(rows.shift_family != 2))
    torch.testing.assert_close(dict(without.tensors), dict(absent.tensors), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(
        without.tensors["scale/weight"], ShiftAware().fitted_to(rows).tensors["scale/weight"], atol=0.01
    )


def test_ruled_out_classes_blank_images_and_no_mistakes_leave_it_finite():
    rows = world(60, 3, [0.01, 0.02], 0)
    logits = rows.logits.masked_fill(rows.logits < 0, -torch.inf)
    rows = replace(rows, logits=logits, features=None, downsampled=torch.zeros_like(rows.downsampled))
    assert abs(overconfidence(ShiftAware().fitted_to(rows), rows)) < 0.01


def audit(**options):
    generator = torch.Generator().manual_seed(0)
    patterns, labels = torch.rand(3, 1, 8, 8, generator=generator), torch.arange(150) % 3
    images = (0.4 + 0.2 * patterns[labels] + 0.2 * torch.randn(150, 1, 8, 8, generator=generator)).clamp(0, 1)
    head = nn.Linear(64, 3)
    head.weight.data = 5 * (patterns - patterns.mean(0)).flatten(1)
    head.bias.data = -(head.weight.data * (0.4 + 0.2 * patterns.flatten(1))).sum(1) + 2
    model = nn.Sequential(nn.Flatten(), head)
    return surefoot.audit(model, TensorDataset(images, labels), progress=False, **options), images


def test_a_shift_is_measured_without_its_family_and_the_guard_is_fitted_on_all(monkeypatch):
    options = {"methods": ["vanilla", "vanilla+shift-aware"], "shifts": {"noise": [0.3], "blur": [2.0]}}
    options["guard"] = "vanilla+shift-aware"
    (first, images), choices = audit(**options), held_out._choices
    monkeypatch.setattr(held_out, "_choices", lambda family: choices("geometric" if family == "noise" else family))
    second, _ = audit(**options)

    def nll(results, shift, strength):
        return results.estimate("nll", "vanilla+shift-aware", shift=shift, strength=strength).value

    assert nll(first, "noise", 0.3) == pytest.approx(nll(second, "noise", 0.3), rel=1e-5)
    assert nll(first, "blur", 2.0) != pytest.approx(nll(second, "blur", 2.0), rel=1e-4)
    assert first.findings.guard.method == "vanilla+shift-aware+gate"
    assert not torch.allclose(first.guard(images).confidence, second.guard(images).confidence, atol=1e-3)
    assert any("whole family" in note for note in first.findings.notes)


def test_saved_outputs_and_few_images_are_turned_down_with_the_reason(tmp_path):
    (saved := tmp_path / "outputs.csv").write_text(
        "true_label,pred_label,confidence\n" + "".join(f"{row % 2},{row % 3 % 2},0.{row}\n" for row in range(50, 99))
    )
    with pytest.raises(InputError, match="needs the model itself"):
        surefoot.score(saved, methods=["shift-aware"], progress=False)
    with pytest.raises(InputError, match="needs 40 images"):
        audit(methods=["shift-aware"], shifts="none", limit=45)


def test_shifted_copies_keep_their_fold_where_only_some_images_are_shifted(monkeypatch):
    monkeypatch.setattr("surefoot.engine.held_out._MOST_SHIFTED", 60)
    seen, fit = [], ShiftAware.fitted_without
    monkeypatch.setattr(
        ShiftAware, "fitted_without", lambda self, rows, left_out: seen.append(rows) or fit(self, rows, left_out)
    )
    audit(methods=["shift-aware"], shifts="none")
    assert len(seen) == 6
    for rows in seen:
        assert torch.isin(rows.seeds[rows.shift_family > 0], rows.seeds[rows.shift_family == 0]).all()
