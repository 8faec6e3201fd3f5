import tarfile
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Maps a file name in ../shared/data to its path, unpacked if it is an archive. Skips where it is absent."""
    unpacked = {}

    def locate(name):
        path = SHARED_DATA / name
        if not path.exists():
            pytest.skip(f"needs {name} in ../shared/data")
        if not name.endswith(".tar.xz"):
            return path
        if name not in unpacked:
            unpacked[name] = tmp_path_factory.mktemp("data")
            with tarfile.open(path) as archive:
                archive.extractall(unpacked[name], filter="data")
        return unpacked[name]

    return locate
