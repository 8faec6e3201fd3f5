"""Class and file names stay text in the report, its figures, the terminal and every CSV file."""

import base64
import csv
import os
from xml.etree import ElementTree

import numpy as np
import pytest
from detection.scenes import truth_of
from files.samples import encoded, write
from report.test_page import Page

from surefoot import Results
from surefoot.cli import main

NAMES = ["=1+1 <script>&\"'{{ 7 }}", "@[red]\x1b[2Jcafé,;"]
MODELS = """
import torch
from torch import nn

def classification():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), segmentation(), nn.Flatten())

def segmentation():
    torch.manual_seed(0)
    return nn.Conv2d(3, 2, 1)

def detection():
    return lambda images: [([[1, 1, 9, 9], [5, 5, 14, 14]], [0.9, 0.6], [0, 1])] * len(images)
"""


def data_for(task):
    pixels = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    images = {f"{NAMES[number % 2]}{number}.png": encoded(each) for number, each in enumerate(pixels)}
    if task == "classification":
        not_utf8 = os.fsdecode(b"\xe9")
        return {f"{name[:-5]}/{not_utf8}{name}": image for name, image in images.items()}
    files = {f"images/{name}": image for name, image in images.items()}
    if task == "segmentation":
        return files | {f"masks/{name}": encoded(each[..., 0] % 2) for name, each in zip(images, pixels, strict=True)}
    truth = truth_of([(n, n % 2, [1, 1, 8, 8]) for n in range(6)], 6, enumerate(NAMES), (16, 16))
    for entry, name in zip(truth["images"], images, strict=True):
        entry["file_name"] = name
    return files | {"instances.json": truth}


@pytest.mark.parametrize("task", ["classification", "segmentation", "detection"])
def test_names_stay_text(tmp_path, monkeypatch, capsys, task):
    monkeypatch.chdir(write(tmp_path, {"models.py": MODELS, "names.txt": "\n".join(NAMES)}))
    write(tmp_path / "data", data_for(task))
    model, options = f"models.py:{task}", "--classes names.txt --mean 0 --std 1 --methods vanilla --shifts none"
    assert main(["audit", model, "data", "--out", "run", *options.split()]) == 0
    images = "data" if task == "classification" else "data/images"
    assert main(["predict", "run", images, "--model", model, "--csv", "answers.csv"]) == 0
    assert main(["predict", "run", images, "--model", model]) == 0
    shown = "".join(capsys.readouterr())
    assert "\x1b[2J" not in shown and "[red]" in shown

    plain = Page((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    assert NAMES[0] in plain.texts[None]
    assert [attributes.get("src") for tag, attributes in plain.elements if tag == "script"] == ["report-examples.js"]
    whole = Results.load("run").save("whole", embed_examples=True)
    page = Page((whole.folder / "report.html").read_text(encoding="utf-8"))
    assert NAMES[0] in page.texts[None] and "script" not in {tag for tag, _ in page.elements}
    sources = [attributes.get("src", "") for _, attributes in page.elements]
    drawings = [base64.b64decode(source.partition(",")[2]) for source in sources if source.startswith("data:image/svg")]
    assert drawings or task != "segmentation"
    assert not [node for each in drawings for node in ElementTree.fromstring(each).iter() if "script" in node.tag]

    texts = [file.read_text(encoding="utf-8-sig") for file in tmp_path.rglob("*.csv")]
    cells = [cell for text in texts for row in csv.reader(text.split("\n")) for cell in row]
    assert f"'{NAMES[0]}" in cells and not [cell for cell in cells if cell.startswith(("=", "@"))]
