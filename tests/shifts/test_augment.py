import torch

from surefoot.core.seeds import image_seeds
from surefoot.shifts.augment import AUGMENTATIONS, augment

IMAGES = torch.rand(200, 3, 8, 12, generator=torch.Generator().manual_seed(0))
SEEDS = image_seeds(0, map(str, range(200)))


def test_about_half_are_flipped_and_the_rest_untouched():
    changed, _ = augment(IMAGES, {"flip": 0.5}, SEEDS)
    flipped, same = ((changed - images).abs().amax((1, 2, 3)) < 1e-5 for images in (IMAGES.flip(-1), IMAGES))
    assert (flipped ^ same).all()
    assert 70 < flipped.sum() < 130


def test_translation_moves_by_whole_pixels():
    dot = torch.zeros(200, 1, 8, 12)
    dot[..., 4, 6] = 1
    moved, _ = augment(dot, {"translate": 0.25}, SEEDS)
    _, _, rows, columns = (moved > 0.999).nonzero().T
    assert len(rows) == 200
    assert (rows.unique().tolist(), columns.unique().tolist()) == ([2, 3, 4, 5, 6], [3, 4, 5, 6, 7, 8, 9])


def test_the_warp_repeats_the_move_and_each_image_depends_on_its_own_seed():
    amounts = {name: 0.6 for name in AUGMENTATIONS if name != "jitter"}
    changed, warp = augment(IMAGES, amounts, SEEDS, size=(6, 6))
    torch.testing.assert_close(warp.sample(IMAGES), changed)
    torch.testing.assert_close(augment(IMAGES[5:7], amounts, SEEDS[5:7], size=(6, 6))[0], changed[5:7])
