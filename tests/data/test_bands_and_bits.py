"""No band or bit of a file is lost on the way to the network."""

import sys

import numpy as np
import pytest
import tifffile
import torch
from colour_toys import LABELS, NLL, PIXELS, Colours, audit, class_folders
from PIL import Image
from torch import nn

from surefoot import Guard, InputError
from surefoot.core.images import Preprocess
from surefoot.data.decode import prepare, read_image


def widened(pixels, bands):
    return np.dstack([pixels[..., :1] // 2] * (bands - 3) + [pixels])


def planes(pixels):
    return pixels.transpose(2, 0, 1)


GREY = {"photometric": "minisblack"}
FORMS = {
    "RGB and near-infrared": (4, lambda p: widened(p, 4), {"photometric": "rgb", "extrasamples": [0]}),
    "a fourth band called alpha": (4, lambda p: widened(p, 4), {"photometric": "rgb"}),
    "16-bit planes": (3, lambda p: planes(p) * np.uint16(257), GREY | {"planarconfig": "separate"}),
    "13 bands": (13, lambda p: widened(p, 13) * np.uint16(257), GREY | {"planarconfig": "contig", "byteorder": ">"}),
    "floats": (5, lambda p: widened(p, 5) / 255, GREY | {"planarconfig": "contig", "compression": "zlib"}),
    "a bare array, bands last": (6, lambda p: widened(p, 6), {}),
    "a bare array, bands first": (6, lambda p: planes(widened(p, 6)), {}),
}


def tiffs(root, convert, **options):
    return class_folders(root, lambda pixels, path: tifffile.imwrite(path, convert(pixels), **options), ".tif")


@pytest.mark.parametrize("form", FORMS)
def test_every_band_reaches_the_network_and_its_guard(tmp_path, form):
    bands, convert, options = FORMS[form]
    folder = tiffs(tmp_path, convert, **options)
    results = audit(Colours(channels=bands), folder, size=16, interpolation="nearest")
    assert results["nll"] == pytest.approx(NLL, 1e-4)
    assert results.guard(folder).label.tolist() == sorted(LABELS)


def test_floats_keep_their_own_units_also_under_shifts_and_in_a_saved_guard(tmp_path):
    folder = tiffs(tmp_path / "set", lambda p: p * np.float32(40) - 500, photometric="rgb")
    results = audit(Colours(), folder, mean=-500, std=255 * 40, shifts="noise=0.001", out=tmp_path / "run")
    assert results["nll"] == pytest.approx(NLL, 1e-4)
    assert [
        each.metrics["accuracy"].value for key, each in results.findings.evaluations.items() if key[0] == "vanilla"
    ] == [1, 1]
    assert Guard.load(tmp_path / "run", model=Colours())(folder).label.tolist() == sorted(LABELS)


def test_bands_that_the_model_does_not_take_are_chosen_by_the_user_or_by_the_file(tmp_path):
    unnamed = tiffs(tmp_path / "a", lambda p: widened(p, 4), planarconfig="contig", **GREY)
    with pytest.raises(InputError, match=r"4 bands, but the model takes 3.*model\.bands"):
        audit(Colours(), unnamed)
    assert audit(Colours(), unnamed, settings={"model.bands": [2, 3, 4]})["nll"] == pytest.approx(NLL, 1e-4)
    named = tiffs(tmp_path / "b", lambda p: np.dstack([p, p[..., 0]]), photometric="rgb", extrasamples=[0])
    results = audit(Colours(), named)
    assert results["nll"] == pytest.approx(NLL, 1e-4) and "The images have 4 bands" in results.verdict
    with pytest.raises(InputError, match="3 channels, but the model takes 4"):
        audit(Colours(channels=4), tiffs(tmp_path / "c", lambda p: p))


def test_a_fourth_band_does_not_dim_the_colours_as_they_are_resized():
    image = Image.fromarray(np.full((8, 8, 4), (200, 100, 50, 0), np.uint8))
    assert prepare(image, Preprocess(4, channels=4))[:, 0, 0].tolist() == [200, 100, 50, 0]


@pytest.mark.parametrize("suffix", [".png", ".jp2", ".ppm", ".tif"])
def test_the_low_byte_of_16_bit_colour_is_kept(tmp_path, suffix):
    codecs = pytest.importorskip("imagecodecs")
    encode = {
        ".png": codecs.png_encode,
        ".jp2": lambda values: codecs.jpeg2k_encode(values, reversible=True),
        ".ppm": lambda values: b"P6\n# low\n8 8\n65535\n" + values.astype(">u2").tobytes(),
        ".tif": lambda values: codecs.tiff_encode(values, compression="lzw", photometric="rgb"),
    }[suffix]
    folder = class_folders(tmp_path, lambda pixels, path: path.write_bytes(encode(pixels.astype(np.uint16))), suffix)
    assert audit(Colours(), folder, std=255 / 65535)["nll"] == pytest.approx(NLL, 1e-4)


def test_without_the_codecs_such_a_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(pytest.importorskip("imagecodecs").png_encode(PIXELS[0].astype(np.uint16)))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match=r"a\.png.*surefoot\[codecs\]"):
        read_image(tmp_path / "a.png", "a.png")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_of_bands_is_turned_upright_as_any_other(tmp_path, orientation):
    found = []
    for values in (PIXELS[0, :5], PIXELS[0, :5] * np.uint16(257)):
        tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(274, "H", 1, orientation)])
        found.append(prepare(read_image(tmp_path / "a.tif", "a"), Preprocess()))
    torch.testing.assert_close(found[1], found[0] / 255)


def test_an_onnx_graph_may_take_many_bands_last(tmp_path):
    pytest.importorskip("onnxruntime")

    class Last(nn.Sequential):
        def forward(self, images):
            return self[0](images.permute(0, 3, 1, 2))

    torch.onnx.export(Last(Colours(channels=5)), (torch.rand(1, 8, 8, 5),), tmp_path / "net.onnx", dynamo=False)
    folder = tiffs(tmp_path / "set", lambda p: widened(p, 5), planarconfig="contig", **GREY)
    assert audit(str(tmp_path / "net.onnx"), folder)["nll"] == pytest.approx(NLL, 1e-4)
