"""A network gets the pixels that it was trained on, or the verdict names the preprocessing that it seems to want."""

import re

import pytest
import torch
import torchvision
from colour_toys import FLOATS, LABELS, NLL, Colours, audit, class_folders
from torch import nn

from surefoot import Guard


class Expecting(nn.Module):
    """It undoes the preprocessing that it expects. Under any other, its answers are shifted or swapped."""

    def __init__(self, mean=(0.0,), std=(1.0,), bgr=False):
        super().__init__()
        self.body, self.bgr = Colours(), bgr
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def forward(self, images):
        pixels = images * self.std + self.mean
        off = (pixels.mean((1, 2, 3)) - FLOATS.mean()).abs()[:, None] > 0.08
        return self.body(pixels.flip(1) if self.bgr else pixels) + off * torch.tensor([1e4, 0, 0])


@pytest.mark.parametrize(
    ("expected", "flags"),
    [
        ({"bgr": True}, "--mean 0 --std 1 --bgr"),
        ({"std": (1 / 255,)}, "--mean 0 --std 0.00392157"),
        ({"mean": (0.5,), "std": (0.5,)}, "--mean 0.5 --std 0.5"),
        (
            {"mean": (0.406, 0.456, 0.485), "std": (1 / 255,), "bgr": True},
            "--mean 0.406,0.456,0.485 --std 0.00392157 --bgr",
        ),
    ],
)
def test_a_much_better_preprocessing_is_named_and_its_flags_work(tmp_path, expected, flags):
    model, folder = Expecting(**expected), class_folders(tmp_path)
    named = re.search(
        r"repeat the run with (--mean (\S+) --std (\S+?)( --bgr)?)\.(\s|$)",
        " ".join(audit(model, folder).verdict.split()),
    )
    assert named[1] == flags
    results = audit(model, folder, mean=named[2].split(","), std=named[3].split(","), bgr=bool(named[4]))
    assert results["nll"] == pytest.approx(NLL, 1e-3) and "preprocessing seems" not in results.verdict


def test_a_model_that_is_simply_poor_gets_no_such_advice(tmp_path):
    assert "preprocessing seems" not in audit(Colours(lambda z: z.roll(1, 1)), class_folders(tmp_path)).verdict


def test_the_guard_and_its_export_take_rgb_and_swap_it_themselves(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = Colours(lambda logits: logits.flip(1))
    audit(model, bgr=True, out=tmp_path / "run")
    guard = Guard.load(tmp_path / "run", model=model)
    guard.export(tmp_path / "guard.onnx")
    (exported,) = runtime.InferenceSession(tmp_path / "guard.onnx").run(["label"], {"images": FLOATS.numpy()})
    assert guard(FLOATS).label.tolist() == exported.tolist() == LABELS.tolist()


@pytest.mark.parametrize("transform_input", [False, True])
def test_googlenet_is_run_as_it_was_trained(tmp_path, transform_input):
    torch.manual_seed(0)
    network = torchvision.models.googlenet(num_classes=3, init_weights=False, transform_input=transform_input)
    images = nn.functional.interpolate(FLOATS, 32)
    for layer in network.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        network(images)
        expected = nn.functional.cross_entropy(network.eval()(images), torch.from_numpy(LABELS)).item()
    torch.save(network.state_dict(), tmp_path / "net.pt")
    data = torch.utils.data.TensorDataset(images, torch.from_numpy(LABELS))
    results = audit("torchvision:googlenet", data, weights=tmp_path / "net.pt", out=tmp_path / "run")
    assert results["nll"] == pytest.approx(expected, 1e-3)
    torch.testing.assert_close(Guard.load(tmp_path / "run")(images).probs, results.guard(images).probs)
