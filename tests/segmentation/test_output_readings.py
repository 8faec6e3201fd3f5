"""What a segmenter's outputs and masks mean is decided by evidence."""

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from pixel_toys import Threshold, audit, blocks, photograph, save, scored, write_set
from torch import nn
from torch.nn import functional

import surefoot
from surefoot import InputError


class Ending(nn.Module):
    def __init__(self, network, end):
        super().__init__()
        self.network, self.end = network, end

    def forward(self, images):
        return self.end(self.network(images))


def odds(logits):
    return logits[:, 1:] - logits[:, :1]


@pytest.mark.parametrize(
    "end",
    [
        lambda z: odds(z).sigmoid().clamp(1e-6, 1 - 1e-6),
        lambda z: torch.stack([odds(z).sigmoid()] * 2).mean(0),
        lambda z: functional.interpolate(z.softmax(1), size=z.shape[2:], mode="bilinear") * 1,
        lambda z: (z.mean((2, 3)).sigmoid(), odds(z).sigmoid()),
        lambda z: [functional.avg_pool2d(z, 8), functional.avg_pool2d(z, 2), z],
        lambda z: (-z.repeat(1, 4, 1, 1).relu(), z),
        lambda z: {"edges": z.flip(-1), "mask": z},
    ],
)
def test_the_output_that_fits_the_masks_is_read_as_what_it_is(tmp_path, end):
    pairs, network = write_set(tmp_path), Threshold(levels=(0.1, 0.5), sharpness=8)
    results = audit(Ending(network, end), tmp_path, {"void": 2})
    expected = scored((network(image).detach(), mask.masked_fill(mask == 2, 255)) for image, mask in pairs)
    assert (results["miou"], results["nll"]) == pytest.approx((expected["miou"], expected["nll"]), abs=1e-4)
    assert torch.equal(results.guard(pairs[0][0]).mask[0], network(pairs[0][0]).argmax(0))


MASKS = torch.from_numpy(np.stack([blocks(seed, (12, 16)) for seed in range(4)])).long()
IMAGES = torch.from_numpy(photograph(MASKS.numpy())).float()[:, None]
LOGITS, ONE_HOT = Threshold()(IMAGES).detach(), functional.one_hot(MASKS).movedim(-1, 1)
MIOU = scored(zip(LOGITS, MASKS, strict=True))["miou"]


@pytest.mark.parametrize("masks", [ONE_HOT, ONE_HOT.bool(), ONE_HOT.float().movedim(1, -1), ONE_HOT.byte() * 255])
def test_one_hot_masks_in_memory(masks):
    assert surefoot.score(LOGITS, masks, methods="vanilla")["miou"] == pytest.approx(MIOU)
    assert audit(Threshold(), list(zip(IMAGES, masks, strict=True)))["miou"] == pytest.approx(MIOU)
    assert scored(zip(LOGITS, masks, strict=True))["miou"] == pytest.approx(MIOU)
    assert surefoot.fit_temperature(LOGITS, masks) == surefoot.fit_temperature(LOGITS, MASKS)


@pytest.mark.parametrize("suffix", ["npy", "png", "nii.gz"])
def test_one_hot_masks_in_files(tmp_path, suffix):
    for folder in ("out", "masks"):
        (tmp_path / folder).mkdir()
    for number, (logits, mask) in enumerate(zip(LOGITS.numpy(), ONE_HOT.byte().numpy(), strict=True)):
        file = tmp_path / f"masks/{number}.{suffix}"
        np.savez(tmp_path / f"out/{number}.npz", logits=logits[:, None] if suffix == "nii.gz" else logits)
        if suffix == "npy":
            np.save(file, mask)
        elif suffix == "png":
            save(file, np.moveaxis(mask, 0, -1).copy())
        else:
            nibabel.save(nibabel.Nifti1Image(mask[:, None].T, np.eye(4)), file)
    assert surefoot.score(tmp_path / "out", tmp_path / "masks", methods="vanilla")["miou"] == pytest.approx(MIOU)


def test_one_hot_masks_with_two_readings_are_refused_and_binary_volumes_are_not():
    gaps = ONE_HOT.clone()
    gaps[..., 0] = 0
    with pytest.raises(InputError, match="in none of them"):
        surefoot.score(LOGITS, gaps)
    with pytest.raises(InputError, match="classes last"):
        surefoot.score(LOGITS.movedim(1, -1), ONE_HOT.movedim(1, -1))
    volumes = torch.from_numpy(blocks(0, (2, 4, 8, 8), 2))
    assert surefoot.score(volumes * 8.0 - 4, volumes, methods="vanilla")["miou"] == 1


def test_probabilities_that_were_saved_as_logits_are_refused(tmp_path):
    (tmp_path / "out").mkdir()
    for number, (logits, mask) in enumerate(zip(LOGITS, MASKS, strict=True)):
        np.savez(tmp_path / f"out/{number}.npz", logits=logits.softmax(0).numpy())
        save(tmp_path / f"masks/{number}.png", mask.byte().numpy())
    with pytest.raises(InputError, match="--kind probabilities"):
        surefoot.score(tmp_path / "out", tmp_path / "masks")


@pytest.mark.parametrize("shift", [1, 0])
def test_a_processor_that_reduces_labels_is_followed_unless_the_masks_are_reduced_already(tmp_path, shift):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(id2label=dict(enumerate("abcdef")), initializer_range=0.5, **sizes)
    model = transformers.SegformerForSemanticSegmentation(config).eval().requires_grad_(False)
    model.decode_head.classifier.bias[-1] = -1e3  # so that no mask holds the last class, which would give it away
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32}, do_reduce_labels=True)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    for number, (image, _) in enumerate(write_set(tmp_path / "data", [(32, 32)] * 4)):
        logits = model(**processor((image * 255).round().byte().expand(3, -1, -1), return_tensors="pt")).logits
        mask = functional.interpolate(logits, (32, 32), mode="bilinear")[0].argmax(0).byte().numpy() + shift
        mask[0] = 0 if shift else 255
        save(tmp_path / f"data/masks/{number}.png", mask)
    results = audit(f"hf:{tmp_path / 'model'}", tmp_path / "data", mean=None, std=None)
    assert results["accuracy"] > 0.995 and any("do_reduce_labels" in note for note in results.findings.notes)


def test_a_sigmoid_map_with_its_channel_last_is_told_so(tmp_path):
    for folder in ("outputs", "masks"):
        (tmp_path / folder).mkdir()
    mask = np.zeros((32, 40), np.uint8)
    mask[8:20, 8:20] = 255
    for number in range(3):
        np.save(tmp_path / f"outputs/{number}.npy", 0.1 + mask[..., None] / 320)
        Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
    with pytest.raises(InputError, match=r"Save it as \(classes, height, width\)"):
        surefoot.score(tmp_path / "outputs", tmp_path / "masks")
