"""Data sets that a study may fetch by name."""

import gzip
import hashlib
import http.client
import os
import urllib.request
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import InputError, unknown_name
from surefoot.core.storage import write_whole


@dataclass(frozen=True)
class Download:
    address: str
    # File name -> SHA-256 of its unpacked content, which stays the same when a mirror compresses it anew.
    checksums: Mapping[str, str]


DOWNLOADS = {
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
    ),
    "mnist": Download(  # the test images alone, which serve as unknowns
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {"t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"},
    ),
}


def fetch(name: str) -> Path:
    """Download a set to the user's cache, unless it is there, and return its folder.

    A file appears in the folder only once it is complete and its checksum is verified.
    """
    if name not in DOWNLOADS:
        raise unknown_name("data set", name, DOWNLOADS)
    download = DOWNLOADS[name]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surefoot" / name
    for file, checksum in download.checksums.items():
        if (folder / file).exists():
            continue
        try:
            _save(f"{download.address}/{file}", checksum, folder / file)
        except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
            raise InputError(
                f"{download.address}/{file} could not be downloaded ({error}). "
                f"Pass --data with a folder that holds {', '.join(download.checksums)}."
            ) from error
    return folder


def _save(address: str, checksum: str, target: Path) -> None:
    with urllib.request.urlopen(address, timeout=30) as response:
        content = response.read()
    if hashlib.sha256(gzip.decompress(content)).hexdigest() != checksum:
        raise ValueError("its checksum is wrong")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
