"""Whatever is done to a file, its reader gives a result or an InputError."""

import json
import random
import re

import numpy as np
import pytest
from files.samples import SAMPLES, masks, write

from surefoot import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = 24
_WORDS = [b"", b"\0", b"\xff", b"\n", b'"', b",", b"-1", b"1e999", b"nan", b"9" * 30, b"[", b"{}", b"..", b"x" * 300]
_VALUES = [None, True, -1, 0.5, 1e300, 10**30, float("nan"), "", "x", "\0", [], [[]], [1], {}, {"id": 1}]


def damaged(content, rng):
    """Cut short, with a byte changed, or with a word replaced."""
    at, kind = rng.randrange(len(content)), rng.randrange(4)
    if kind < 2:
        return content[:at] + (bytes([rng.randrange(256)]) + content[at + 1 :]) * kind
    start, end = rng.choice(list(re.finditer(rb"[\w.]+|\W", content))).span()
    return content[:start] + rng.choice(_WORDS) + content[end:]


def retyped(tree, rng):
    """Still valid JSON, but with one value of another kind."""
    places, nodes = [], [tree := json.loads(json.dumps(tree))]
    for node in nodes:
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            nodes.append(node[key])
    node, key = rng.choice(places)
    node[key] = rng.choice(_VALUES)
    return json.dumps(tree).encode()


def refusals(read, root, files):
    rng, count = random.Random(0), 0
    read(write(root, files))
    for name, original in files.items():
        whole = (root / name).read_bytes()
        for turn in range(ROUNDS if whole else 0):
            is_tree = isinstance(original, dict | list)
            (root / name).write_bytes(retyped(original, rng) if is_tree and turn % 2 else damaged(whole, rng))
            try:
                read(root)
            except InputError as error:
                assert str(root) in str(error)
                count += 1
        (root / name).write_bytes(whole)
    return count


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_file_is_read_or_named(tmp_path, sample):
    read, files = SAMPLES[sample]
    assert refusals(read, tmp_path, files) > 0


def test_a_damaged_volume_is_read_or_named(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    volume = nibabel.Nifti1Image(np.arange(24, dtype=np.int16).reshape(2, 3, 4) % 2, np.eye(4)).to_bytes()
    assert refusals(masks, tmp_path, {"images/a.nii": volume, "masks/a.nii": volume}) > 0
