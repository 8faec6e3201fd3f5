"""Reruns every benchmark, each in a process of its own. They print ours, the peer's and the ratio.

    python benchmarks/all.py [NAME ...] [--outputs FOLDER] [--photos FOLDER]

Where there is a CUDA GPU, both sides use it in the benchmarks that have a form for one. CUDA_VISIBLE_DEVICES= hides it.
One that fails does not stop the others; the exit status is then 1.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
# Any other script here runs once, without arguments. A word in braces is an option of this command.
ARGUMENTS = {
    "default_audit": ["{photos}"],
    "label_errors": ["{outputs}"],
    "mc_dropout": ["resnet18", "mobilenet_v2", "error {photos}"],
    "mc_dropout_detection": ["ssd300 detr yolo11n"],
    "pixel_metrics": ["speed", "memory"],
    "promises": ["{outputs}"],
    "screening": ["{outputs}"],
}
FOR_GPUS = ("audit", "default_audit", "guard", "mc_dropout", "pixel_metrics", "study", "temperature")
SHARED = ("all", "feature_peers", "generated", "peer_metrics", "peer_torchmetrics", "stopwatch", "timing", "worlds")
NAMES = sorted(path.stem for path in HERE.glob("*.py") if path.stem not in SHARED)


def run(names, folders):
    """The commands that failed."""
    failed = []
    for name in names:
        for line in ARGUMENTS.get(name, [""]):
            print(f"\n== {name} {line}", flush=True)
            if missing := [option for option, folder in folders.items() if f"{{{option}}}" in line and not folder]:
                print(f"Left out, since it needs --{missing[0]}.")
                continue
            words, start = [word.format(**folders) for word in line.split()], time.perf_counter()
            hidden = {} if name.startswith(FOR_GPUS) and line != "memory" else {"CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, HERE / f"{name}.py", *words]
            if subprocess.run(command, env=os.environ | hidden, check=False).returncode:
                failed.append(f"{name} {line}".strip())
            print(f"({time.perf_counter() - start:.0f} s)")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only some of {', '.join(NAMES)}")
    parser.add_argument(
        "--outputs", help="a folder of classifiers' saved outputs, for promises.py and label_errors.py and screening.py"
    )
    parser.add_argument("--photos", help="a folder for each ImageNet class, for default_audit.py and mc_dropout.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}; there are {', '.join(NAMES)}")
    if failed := run(arguments.names or NAMES, {"outputs": arguments.outputs, "photos": arguments.photos}):
        sys.exit(f"\nFailed: {'; '.join(failed)}")
