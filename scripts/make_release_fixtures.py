"""Make tests/guard/fixtures/version-X.tar.xz: small runs of the installed version, with their guards' answers.

Run it once for each release. The fixtures of earlier versions stay as they are, since later versions must open them.
There is a run for each task with a model and another from saved outputs, all on seeded synthetic data.
"""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

import surefoot
from surefoot.core.user_code import import_file

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "guard" / "fixtures"
ARCHIVE, HOME = FIXTURES / f"version-{surefoot.__version__}.tar.xz", Path("kept")
MODELS = import_file(FIXTURES / "models.py")
PLAIN = {"mean": 0, "std": 1, "shifts": "none", "progress": False, "bins": 5}
FIELDS = ("label", "confidence", "accepted", "unfamiliar", "probs", "prediction_set", "novelty", "boxes", "score")


def save_images(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(folder / f"{number}.png")


def as_bytes(values):
    return values.clamp(0, 1).mul(255).round().byte()


def tinted_images(count):
    """Noisy images that lean towards the colour of their class."""
    labels = torch.arange(count) % 3
    tints = 0.35 + 0.25 * torch.eye(3)[labels] + 0.16 * torch.randn(count, 3)
    return as_bytes(tints[..., None, None] + 0.05 * torch.randn(count, 3, 8, 8)), labels


def classification():
    model, (images, labels) = MODELS.classifier(), tinted_images(240)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimiser.step()
    images, labels = tinted_images(240)
    for label, name in enumerate(("red", "green", "blue")):
        save_images(Path("photos", name), images[labels == label])
    save_images(Path("strangers"), as_bytes(torch.rand(20, 3, 8, 8).round()))
    fresh = torch.cat([tinted_images(20)[0], as_bytes(torch.rand(4, 3, 8, 8).round())])
    options = PLAIN | {"methods": "vanilla,vanilla+shift-aware", "guard": "vanilla+shift-aware", "max_error": 0.2}
    options |= {"classes": ["red", "green", "blue"], "ood": "strangers", "shifts": "noise=0.1"}
    yield "classifier", surefoot.audit(model.eval(), "photos", **options), fresh
    with torch.no_grad():
        logits, fresh_logits = 2 * model(images / 255), 2 * model(fresh / 255)
    options = {"methods": "vanilla,vanilla+temperature", "max_error": 0.2, "max_miss": {"0": 0.3}, "bins": 5}
    yield "class-logits", surefoot.score(logits, labels, kind="logits", **options), fresh_logits


def segmentation():
    model, levels = MODELS.segmenter(), torch.tensor([0.1, 0.5, 0.9])
    with torch.no_grad():
        model.weight[:], model.bias[:] = 60 * levels.view(3, 1, 1, 1), -30 * levels**2
    masks = torch.randint(3, (44, 2, 2)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    images = as_bytes(levels[masks][:, None] + 0.15 * torch.randn(44, 1, 8, 8))
    save_images(Path("scans", "images"), images[:40])
    save_images(Path("scans", "masks"), masks[:40, None].byte())
    options = {"methods": "vanilla", "bins": 5}
    yield "segmenter", surefoot.audit(model, "scans", max_error=0.12, **PLAIN | options), images[40:]
    with torch.no_grad():
        logits = model(images / 255)
    yield "mask-logits", surefoot.score(logits[:40], masks[:40], kind="logits", max_miss=0.1, **options), logits[40:]


def detection():
    """Each quarter of an image is red or green, and the stronger its colour, the likelier it is to be an object."""
    model, strengths, labels = MODELS.detector(), torch.rand(66, 2, 2), torch.randint(2, (66, 2, 2))
    quarters = torch.eye(3)[labels].permute(0, 3, 1, 2) * strengths[:, None]
    images = as_bytes(quarters.repeat_interleave(8, 2).repeat_interleave(8, 3))
    save_images(Path("scenes"), images[:60])
    with torch.no_grad():
        found = model(images / 255)
    boxes = [
        {"image_id": number, "category_id": label + 1, "bbox": [*box[:2], 8, 8], "score": score}
        for number, each in enumerate(found[:60])
        for box, score, label in zip(*(each[name].tolist() for name in ("boxes", "scores", "labels")), strict=True)
    ]
    objects = [box for box in boxes if torch.rand(()) < box["score"] ** 0.5]
    truth = {
        "images": [{"id": number, "file_name": f"{number}.png", "width": 16, "height": 16} for number in range(60)],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}],
        "annotations": [
            {"id": number + 1, "area": 64, "iscrowd": 0} | {key: box[key] for key in box if key != "score"}
            for number, box in enumerate(objects)
        ],
    }
    Path("scenes", "truth.json").write_text(json.dumps(truth))
    Path("boxes.json").write_text(json.dumps(boxes))
    options = {"methods": "vanilla", "guard": "vanilla+platt", "bins": 5}
    named = PLAIN | options | {"classes": ["red", "green"], "max_miss": 0.2}
    yield "detector", surefoot.audit(model, "scenes/truth.json", **named), images[60:]
    rows = [torch.cat([each["boxes"], each["scores"][:, None], each["labels"][:, None] + 1], 1) for each in found[60:]]
    yield "boxes", surefoot.score("boxes.json", "scenes/truth.json", max_error=0.3, **options), torch.stack(rows)


def keep(name, results, inputs):
    """The report is left out, since it is drawn again from the findings."""
    home = HOME / name
    results.save(home)
    for file in home.iterdir():
        if file.name not in ("run.json", "findings.safetensors", "metrics.csv", "guard"):
            file.unlink()
    answers = results.guard(list(inputs) if name == "boxes" else inputs)
    found = {field: getattr(answers, field, None) for field in FIELDS}
    tensors = {field: torch.cat(each) if isinstance(each, list) else each for field, each in found.items()}
    kept = {field: each.contiguous() for field, each in (tensors | {"inputs": inputs}).items() if each is not None}
    save_file(kept, HOME / f"{name}.safetensors")
    print(name, results.guard.method, results.guard.promise, f"Accepted: {kept['accepted'].float().mean():.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # so that every stored path is relative
        for task in (classification, segmentation, detection):
            torch.manual_seed(0)
            for case in task():
                keep(*case)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(HOME, ".", filter=lambda entry: entry.replace(mtime=0, uname="", gname="", deep=False))
