"""Cut the demo's data from Fashion-MNIST, as Debian's package dataset-fashion-mnist installs it.

Usage: python scripts/cut_demo_data.py [FOLDER_OF_THE_FOUR_IDX_FILES]
"""

import gzip
import struct
import sys
from pathlib import Path

from surefoot.data.formats.idx import read_idx

SOURCE = Path("/usr/share/datasets/fashion-mnist")
DEMO = Path(__file__).parents[1] / "src" / "surefoot" / "demo_data"
COUNTS = {"train": 8000, "t10k": 2500}
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def cut(source: Path, target: Path) -> None:
    for split, count in COUNTS.items():
        for content, dimensions in (("images", 3), ("labels", 1)):
            name = f"{split}-{content}-idx{dimensions}-ubyte.gz"
            kept = read_idx(source / name, dimensions)[:count].numpy()
            header = struct.pack(f">{1 + dimensions}I", 0x800 + dimensions, *kept.shape)
            (target / name).write_bytes(gzip.compress(header + kept.tobytes(), mtime=0))
    (target / "classes.txt").write_text("\n".join(CLASSES) + "\n")


if __name__ == "__main__":
    cut(Path(sys.argv[1]) if sys.argv[1:] else SOURCE, DEMO)
