import pickle

import cloudpickle
import pytest
import torch
from synthetic import colour_net, read_metrics, write_folders

import surefoot
from surefoot.core.errors import InputError
from surefoot.shifts.registry import FAMILIES, SHIFTS, apply_shift, find_shift, register_shift, shift_digest


@pytest.fixture(autouse=True)
def only_built_in_shifts_remain():
    yield
    for name in set(SHIFTS) - SHIFTS.built_in:
        del SHIFTS[name]


def test_a_run_finds_it_by_name_and_an_edit_is_not_served_from_the_cache(tmp_path):
    data = write_folders(tmp_path / "data", per_class=10)

    def accuracies():
        surefoot.audit(colour_net(), data, methods="vanilla", shifts=["swap"], mean=0, std=1, out=tmp_path / "run")
        found = {key: value[0] for key, value in read_metrics(tmp_path / "run").items() if key[0] == "vanilla"}
        return {key[3]: value for key, value in found.items() if key[2] == "swap" and key[4] == "accuracy"}

    register_shift("swap", strengths=[0.5])(lambda images, strength: images * 0)
    assert accuracies() == {"0.5": pytest.approx(1 / 3, abs=1e-3)}  # black images all get one class
    register_shift("swap", strengths=[0.5])(lambda images, strength: images)
    assert accuracies()["0.5"] > 0.7


def test_it_is_in_no_family_that_shift_aware_calibration_is_fitted_on():
    before = dict(FAMILIES)
    register_shift("my_noise")(lambda images, strength: images)
    assert find_shift("My-Noise").strengths == (0.25, 0.5, 1)
    assert before == FAMILIES and find_shift("my_noise").family not in FAMILIES


def test_it_travels_to_a_process_that_has_not_registered_it():
    gain = 2

    @register_shift("stamp", strengths=[0.1])
    def stamp(images, strength, seeds):
        return images + gain * strength * seeds.remainder(2).view(-1, 1, 1, 1)

    shift, images, seeds = find_shift("stamp"), torch.zeros(16, 1, 2, 2), torch.arange(16)
    sent = cloudpickle.dumps(shift)
    del SHIFTS["stamp"]
    received = pickle.loads(sent)
    result = apply_shift(received, images, 0.1, seeds)[0]
    assert result.unique().tolist() == pytest.approx([0, 0.2])
    assert torch.equal(result, apply_shift(shift, images, 0.1, seeds)[0])
    assert shift_digest(received) == shift_digest(shift)


@pytest.mark.parametrize(
    ("name", "options", "function", "message"),
    [
        ("motion_blur", {}, lambda images, strength: images, "already has a shift"),
        (print, {}, None, "Give the shift a name"),
        ("a", {}, lambda images: images, "function of .images, strength"),
        ("a", {"strengths": [0]}, None, "strength above 0"),
        ("a", {"strengths": 0.5}, None, "list of numbers"),
        ("a", {"strengths": [2], "strongest": 1}, lambda images, strength: images, "from 0 to 1"),
    ],
)
def test_mistakes_are_named_at_registration(name, options, function, message):
    with pytest.raises(InputError, match=message):
        register_shift(name, **options)(function)
