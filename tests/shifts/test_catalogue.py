import pickle
import random

import numpy as np
import pytest
import torch

from surefoot.core.errors import InputError
from surefoot.core.seeds import image_seeds
from surefoot.shifts.registry import SHIFTS, apply_shift, custom_shift, find_shift, shift_digest

SEEDS = image_seeds(0, "abcde")


def random_images(*shape):
    return torch.rand(len(SEEDS), *shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 37, 70), (5, 48, 20), (3, 2, 3)])
@pytest.mark.parametrize("name", SHIFTS)
def test_an_image_gets_the_same_pixels_in_any_batch_order_or_layout(name, shape):
    shift, images = SHIFTS[name], random_images(*shape)
    strength, before = shift.strengths[-1], images.clone()
    whole, warp = apply_shift(shift, images, strength, SEEDS)
    assert torch.equal(images, before)
    assert whole.shape == images.shape and whole.min() >= 0 and whole.max() <= 1
    assert (warp is not None) == (shift.family == "geometric")
    alone = [
        apply_shift(shift, image[None], strength, seed[None])[0] for image, seed in zip(images, SEEDS, strict=True)
    ]
    torch.testing.assert_close(torch.cat(alone), whole)
    backwards = images.flip(0).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(apply_shift(shift, backwards, strength, SEEDS.flip(0))[0].flip(0), whole)


@pytest.mark.parametrize("name", SHIFTS)
def test_strengths_run_from_clean_to_harsh_and_the_extremes_are_finite(name):
    shift = SHIFTS[name]
    images = torch.nn.functional.interpolate(random_images(3, 8, 8), 32, mode="bilinear")
    harm = [(apply_shift(shift, images, level, SEEDS)[0] - images).square().mean() for level in (0, *shift.strengths)]
    assert 0 == harm[0] < harm[1] < harm[2] < harm[3]
    for strength in (1e-12, min(shift.strongest, 1e6)):
        assert apply_shift(shift, images, strength, SEEDS)[0].isfinite().all()


@pytest.mark.parametrize("strength", [-0.1, 1.5, float("nan")])
def test_a_strength_out_of_range_is_refused(strength):
    with pytest.raises(InputError, match="from 0 to 1"):
        apply_shift(SHIFTS["contrast"], random_images(1, 4, 4), strength, SEEDS)


def test_a_misspelt_shift_gets_the_right_name():
    with pytest.raises(InputError, match="Did you mean 'motion-blur'"):
        find_shift("motionblur")


def test_a_function_on_the_global_generators_is_repeatable_and_leaves_them_alone():
    def flicker(images, strength):
        return images.add_(torch.randn_like(images) * strength * np.random.rand() * random.random())

    shift, images = custom_shift(flicker), random_images(3, 8, 8)
    state = torch.get_rng_state()
    whole = apply_shift(shift, images, 0.5, SEEDS)[0]
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(images, random_images(3, 8, 8))
    assert torch.equal(apply_shift(shift, images[3:], 0.5, SEEDS[3:])[0], whole[3:])
    assert not torch.equal(apply_shift(shift, images, 0.5, SEEDS + 1)[0], whole)


def test_a_function_in_a_file_pickles_and_is_named_by_its_code(tmp_path):
    file, images = tmp_path / "mine.py", random_images(1, 4, 4)
    file.write_text("def dim(images, strength, seeds):\n    return images * (1 - strength)\n")
    shift = pickle.loads(pickle.dumps(find_shift(f"{file}:dim")))
    assert torch.equal(apply_shift(shift, images, 0.5, SEEDS)[0], images / 2)
    before = shift_digest(shift)
    file.write_text("def dim(images, strength):\n    return images[:, :, 1:]\n")
    edited = find_shift(f"{file}:dim")
    assert shift_digest(edited) != before
    with pytest.raises(InputError, match=r"dim returned torch.float32 \[1, 1, 3, 4\]"):
        apply_shift(edited, images, 0.5, SEEDS)


def test_a_function_is_named_by_the_arrays_and_modules_that_it_uses():
    field, lens = np.ones((64, 64)), torch.nn.Conv2d(1, 1, 1)
    shift = custom_shift(lambda images, strength: lens(images) * torch.from_numpy(field))
    before = shift_digest(shift)
    assert shift_digest(shift) == before
    field[32, 32] = 0
    with_a_spot = shift_digest(shift)
    lens.bias.data += 1
    assert len({before, with_a_spot, shift_digest(shift)}) == 3
