"""The runs that a run's folder keeps beside its current one: those that were replaced, and those that failed."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path

from surefoot.guard.folder import IN_A_RUN, REPLACED

FAILED = "failed"
_UNFINISHED = ".unfinished"


def numbered_runs(folder: Path) -> list[Path]:
    """Its subfolders 1, 2 and so on, in order."""
    return sorted((each for each in folder.glob("*") if each.name.isdecimal()), key=lambda each: int(each.name))


def next_run(folder: Path) -> Path:
    runs = numbered_runs(folder)
    return folder / str(int(runs[-1].name) + 1 if runs else 1)


def guard_folders(run: Path) -> list[Path]:
    """Those of the run and of all that are kept with it, which may share their weights."""
    root = run.parents[1] if run.parent.name == FAILED else run
    return [each / IN_A_RUN for each in (root, *numbered_runs(root / REPLACED), *numbered_runs(root / FAILED))]


def keep_copy(run: Path, files: Sequence[Path]) -> Path:
    """Give the run's files a second home in replaced/N, which appears whole or not at all, and return that folder.

    They are hard links where the file system has them, so that they take no more room.
    """
    names = [file.relative_to(run) for file in files]
    for latest in numbered_runs(run / REPLACED)[-1:]:
        if len(filecmp.cmpfiles(run, latest, names, shallow=False)[0]) == len(names):
            return latest  # an attempt to replace this run was stopped after it had made the copy
    unfinished = run / REPLACED / _UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    for name in names:
        (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (unfinished / name).hardlink_to(run / name)
        except OSError:
            shutil.copy2(run / name, unfinished / name)
    return unfinished.rename(next_run(run / REPLACED))
