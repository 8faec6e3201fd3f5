"""Build the wheel into dist/, install it in a scratch folder, and run the demo from there."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, text=True, **options)


if __name__ == "__main__":
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", ROOT / "dist", ROOT)
    wheel = max((ROOT / "dist").glob("surefoot-*.whl"), key=os.path.getmtime)
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel)
        outside = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(site)}}
        imported = python("-c", "import surefoot; print(surefoot.__file__)", capture_output=True, **outside).stdout
        assert imported.startswith(str(site)), f"{imported} is not the wheel's"
        python("-m", "surefoot", "demo", "--out", "run", **outside)
        assert Path(scratch, "run", "report.html").exists()
