"""Run the demo, predict and an export on the lowest version of each dependency that pyproject.toml declares.

Usage: python scripts/check_lowest_versions.py [EXTRA ...]     The extra "onnx" is always included.

Those versions go into a scratch environment, which also sees the packages of the Python that runs this script. So torch
and torchvision are the installed ones rather than the lowest: downloading them again would take gigabytes. Nothing that
is installed is changed. Run it on the lowest declared Python, since old releases have no wheels for newer ones.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REUSED = ("torch", "torchvision")
SAVE_IMAGES = """
import surefoot
from surefoot.data.sources import open_images
from PIL import Image

pixels = open_images(surefoot.__path__[0] + "/demo_data").images
for number in range(12):
    Image.fromarray(pixels[number][0].numpy()).save(f"new/{number}.png")
"""


def lowest_versions(extras):
    """Each requirement is written NAME>=VERSION, and becomes NAME==VERSION."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = (requirement for extra in extras for requirement in project["optional-dependencies"][extra])
    bounds = dict(requirement.split(">=") for requirement in (*project["dependencies"], *optional))
    return [f"{name}=={version}" for name, version in bounds.items() if name not in REUSED]


def make_environment(folder, requirements):
    """Returns its Python. Its own packages come before the installed ones, which pip there never removes."""
    venv.create(folder)
    places = {"base": str(folder), "platbase": str(folder)}
    python = Path(sysconfig.get_path("scripts", "venv", places), "python")
    inherited = f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\n"
    Path(sysconfig.get_path("purelib", "venv", places), "inherited.pth").write_text(inherited)
    options = "--quiet", "--only-binary", ":all:", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check"
    subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
    return python


if __name__ == "__main__":
    requirements = lowest_versions(["onnx", *sys.argv[1:]])
    print("Lowest versions:", *requirements, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        python = make_environment(Path(scratch, "venv"), requirements)
        Path(scratch, "new").mkdir()
        for arguments in (
            ["-m", "surefoot", "demo", "--guard", "vanilla+shift-aware", "--out", "run"],
            ["-c", SAVE_IMAGES],
            ["-m", "surefoot", "predict", "run", "new", "--csv", "answers.csv"],
            ["-m", "surefoot", "export", "run", "--onnx", "guard.onnx", "--check", "new"],
        ):
            subprocess.run([python, *arguments], check=True, cwd=scratch, env=os.environ | {"SUREFOOT_DEBUG": "1"})
