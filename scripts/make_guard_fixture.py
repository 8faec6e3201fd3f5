"""Make tests/guard/fixtures/format-N: a small guard of the current format, with some images and its answers to them.

Run it once for each new format. The fixtures of earlier formats stay as they are, since later versions must open them.
"""

import json
import shutil
from pathlib import Path

from PIL import Image

import surefoot
from surefoot.data.sources import open_images
from surefoot.guard.manifest import FORMAT

DATA = Path(surefoot.__file__).parent / "demo_data"
HOME = Path(__file__).parents[1] / "tests" / "guard" / "fixtures" / f"format-{FORMAT}"
SETTINGS = {
    "methods": "vanilla",
    "guard.method": "vanilla+shift-aware",
    "shifts": "none",
    "data.train_limit": 300,
    "data.limit": 400,
    "guard.max_error": 0.2,
}

if __name__ == "__main__":
    guard = surefoot.study(DATA / "study.toml", settings=SETTINGS).guard
    shutil.rmtree(HOME, ignore_errors=True)
    guard.save(HOME / "guard")
    (HOME / "images").mkdir()
    pixels = open_images(DATA).images
    for number in range(12):
        image = pixels[number][0] if number < 9 else 255 - pixels[number][0]  # negatives are unfamiliar
        Image.fromarray(image.numpy()).save(HOME / "images" / f"{number:02}.png")
    rows = [row | {"file": Path(row["file"]).name} for row in guard(HOME / "images").rows()]
    (HOME / "answers.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
