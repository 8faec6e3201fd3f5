"""A class with a name of its own is not the background, unless the user says so."""

import pytest
import torch
from pixel_toys import Threshold, audit, write_set

from surefoot import InputError


@pytest.mark.parametrize(
    ("classes", "stated", "background"),
    [
        (["Sky", "Road", "Car"], {}, None),
        (["Sky", "Road", "Car"], {"background": "sky"}, 0),
        (["Sky", "Road", "Car"], {"background": 2}, 2),
        (["Road", "__background__", "Car"], {}, 1),
        (["LABEL_0", "LABEL_1", "LABEL_2"], {}, 0),
        (["no damage", "crack", "rust"], {}, 0),
        (["nose", "eye", "ear"], {}, None),
        (None, {}, 0),
    ],
)
def test_dice_leaves_out_only_a_background_and_the_report_says_which(tmp_path, classes, stated, background):
    ((image, truth),) = write_set(tmp_path, [(16, 24)])
    results = audit(Threshold(), tmp_path, stated, classes=classes)
    predicted = Threshold()(image).argmax(0)
    counted = [(predicted == number, truth == number) for number in range(3) if number != background]
    dice = torch.stack([2 * (ours & true).sum() / (ours.sum() + true.sum()) for ours, true in counted])
    assert results["dice"] == pytest.approx(dice.mean().item())
    said = "No class was taken" if background is None else f"“{(classes or '012')[background]}” was taken"
    assert any(f"{said} as the background" in note for note in results.findings.notes)


def test_an_unknown_background_is_refused(tmp_path):
    write_set(tmp_path)
    with pytest.raises(InputError, match="Sky"):
        audit(Threshold(), tmp_path, {"background": "Skye"}, classes=["Sky", "Road", "Car"])
