import os
import sys
import tarfile
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
REGISTRIES = {
    "metrics.registry": "METRICS",
    "ood.registry": "SCORES",
    "calibration.registry": "CALIBRATORS",
    "shifts.registry": "SHIFTS",
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="show the tests the GPU; it is for tests/test_cuda.py")


def pytest_configure(config):
    """Many tests expect equal digits from two runs, which a CPU gives."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _only_built_in_entries_remain():
    """What a test or an example registers would otherwise show in every later test."""
    yield
    for home, table in REGISTRIES.items():
        if registry := getattr(sys.modules.get(f"surefoot.{home}"), table, None):
            for name in registry.keys() - registry.built_in:
                del registry[name]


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
