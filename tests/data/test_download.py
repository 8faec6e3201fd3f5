import gzip
import hashlib
from pathlib import Path

import pytest

from surefoot.core.errors import InputError
from surefoot.data.download import DOWNLOADS, Download, fetch


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    file = tmp_path / "set.gz"
    file.write_bytes(gzip.compress(b"pixels"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(
        DOWNLOADS, "set", Download(tmp_path.as_uri(), {"set.gz": hashlib.sha256(b"pixels").hexdigest()})
    )
    return file


def test_a_set_is_fetched_once(mirror):
    content = mirror.read_bytes()
    folder = fetch("set")
    mirror.unlink()
    assert fetch("set") == folder
    assert [file.read_bytes() for file in folder.iterdir()] == [content]


@pytest.mark.parametrize(
    "content", [gzip.compress(b"other"), gzip.compress(b"pixels")[:-5], b"<html>", None], ids=range(4)
)
def test_a_failed_download_leaves_nothing(mirror, content):
    mirror.write_bytes(content) if content else mirror.unlink()
    with pytest.raises(InputError, match="Pass --data"):
        fetch("set")
    assert not list(mirror.parent.glob("cache/**/*.gz"))


def test_the_checksums_are_those_of_debian_s_copy():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    for name, checksum in DOWNLOADS["fashion-mnist"].checksums.items():
        assert hashlib.sha256(gzip.decompress((folder / name).read_bytes())).hexdigest() == checksum
