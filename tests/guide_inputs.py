"""Stand-ins for the guides' data, made in the working directory. Each leads to the verdict that its guide shows."""

import gzip
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pixel_toys
import torch
from multilabel.tag_toys import logits_and_truth
from PIL import Image, ImageDraw, ImageFont
from synthetic import logits_and_labels

import surefoot
from surefoot.data.reviews.files import review_csv


def screening(tutorial):
    rng = np.random.default_rng(0)
    for file, share in (("test.npz", 0.1), ("new.npz", 0.01)):
        labels = (np.arange(3000) < share * 3000).astype(int)
        log_odds = 4 * (np.log(1 / 9) + 3 * rng.normal(3 * labels - 1.5))
        np.savez(file, logits=np.column_stack([0 * log_odds, log_odds]), labels=labels, classes=["other", "cat"])


def multi_label(tutorial):
    header = "logit_cat,logit_dog,logit_person,cat,dog,person"
    for seed, file in enumerate(("tags.csv", "new-tags.csv")):
        # As in the guide, no label is measurably the worst: these three are about equally common.
        logits, truth = (each[:, 8:11] for each in logits_and_truth(400, 40, seed))
        rows = np.column_stack([logits + 2, truth])
        np.savetxt(file, rows, "%g", delimiter=",", header=header, comments="")


def yolo(tutorial):
    """Saved boxes stand in for the checkpoint. They have low scores, and miss most platelets."""
    Path("data.yaml").write_text("val: images/val\nnames: [RBC, Platelets]\n")
    for folder in ("labels/val", "boxes"):
        Path(folder).mkdir(parents=True)
    rng = np.random.default_rng(0)
    objects = [[int(at > 5), 0.06 + at / 8, 0.5, 0.1, 0.1] for at in range(8)]
    for number in range(60):
        pixel_toys.save(Path(f"images/val/{number}.png"), np.full((80, 80), number, np.uint8))
        np.savetxt(f"labels/val/{number}.txt", objects, "%g")
        hits = [[*each, rng.uniform(0.35, 0.75)] for each in objects if rng.random() < (0.9, 0.4)[each[0]]]
        false = [[0, 0.5, top, 0.1, 0.1, rng.uniform(0.3, 0.5) * scale] for top, scale in ((0.1, 1), (0.9, 0.01))]
        np.savetxt(f"boxes/{number}.txt", hits + false, "%g")


def medical_masks(tutorial):
    Path("net.py").write_text(
        "from pixel_toys import Threshold\nbuild = lambda: Threshold((-1.2, 0, 1.2), sharpness=6)"
    )
    torch.save(runpy.run_path("net.py")["build"]().state_dict(), "best.pt")
    pixel_toys.write_set(Path("scans"), [(32, 32)] * 13)
    pixel_toys.write_set(Path(), [(32, 32)] * 2, images="new", masks="unused", seed=20)


def your_own_method(tutorial):
    for seed, file in enumerate(("test.npz", "new.npz")):
        logits, labels = logits_and_labels(3000, 3, seed=seed)
        labels = torch.multinomial((3 * logits).softmax(1), 1, generator=torch.Generator().manual_seed(9))[:, 0]
        np.savez(file, probabilities=(5 * logits).softmax(1), labels=labels)


def unknown_inputs(tutorial):
    _link(tutorial, "net.py", "best.pt", "classes.txt", "test")
    rng = np.random.default_rng(0)
    Path("digits").mkdir()
    for number in range(400):
        image, font = Image.new("L", (28, 28)), ImageFont.load_default(rng.uniform(20, 32))
        place = tuple(14 + rng.uniform(-3, 3, 2))
        ImageDraw.Draw(image).text(place, str(number % 10), 255, font, "mm", stroke_width=number % 3)
        image.save(f"digits/{number}.png")


def after_deployment(tutorial):
    """The tutorial's training images, moved by two pixels, stand in for new ones."""
    _link(tutorial, "net.py", "best.pt", "classes.txt")
    shutil.copytree(tutorial / "run", "run")
    names, data = Path("classes.txt").read_text().splitlines(), Path(surefoot.__file__).parent / "demo_data"
    images, labels = (
        np.frombuffer(gzip.decompress((data / f"train-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    images = np.pad(images.reshape(-1, 28, 28), ((0, 0), (0, 0), (2, 0)))[..., :28]
    for number in range(2600):
        folder = Path("new") if number < 600 else Path("march", names[labels[number]])
        pixel_toys.save(folder / f"{number}.png", images[number])

    queue = surefoot.review(surefoot.Guard.load("run", model="net.py:build"), "new/", "queue.html", sample=200)
    truths = [(names[labels[int(Path(item.file).stem)]],) for item in queue.items]
    items = [
        replace(item, label=truth, verdict="right" if truth == item.answer else "wrong")
        for item, truth in zip(queue.items, truths, strict=True)
    ]
    Path("reviewed.csv").write_text(review_csv(replace(queue, items=tuple(items))), encoding="utf-8")

    model = runpy.run_path("net.py")["build"]()
    model.load_state_dict(torch.load("best.pt"))
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for batch in np.split(np.arange(2600, 8000), 54) * 2:
        optimiser.zero_grad()
        outputs = model(torch.tensor(images[batch, None]) / 255)
        torch.nn.functional.cross_entropy(outputs, torch.tensor(labels[batch]).long()).backward()
        optimiser.step()
    torch.save(model.state_dict(), "retrained.pt")


def _link(folder, *names):
    for name in names:
        Path(name).symlink_to(folder / name)
