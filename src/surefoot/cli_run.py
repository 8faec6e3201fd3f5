"""A run from the command line: its folder, its summary, and any --fail-if conditions."""

import atexit
import gc
import re
import shlex
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.core.errors import InputError, printable, reading

if TYPE_CHECKING:
    from surefoot.results import Results

COMMAND_LINE: list[str] = []  # the words after "surefoot", for the report to repeat


class TurnedDown(Exception):
    """A --fail-if condition holds."""


def run_verb(
    verb: str, name: str, *inputs: Any, out: Path | None, assignments: list[str] | None = None, **options: Any
) -> None:
    with starting_up():
        from rich.console import Console

        from surefoot import api
        from surefoot.engine.study_file import parse_assignments
        from surefoot.report.checks import Check
        from surefoot.report.terminal import summary

    checks = [Check.parse(condition) for condition in options.pop("fail_if", None) or ()]
    options = {key: value for key, value in options.items() if value is not None}
    if assignments:
        options["settings"] = parse_assignments(assignments)
    out = out or Path("runs", name)
    token = api.COMMAND.set(shlex.join(["surefoot", *COMMAND_LINE]))
    try:
        results: Results = getattr(api, verb)(*inputs, out=out, **options)
    finally:
        api.COMMAND.reset(token)
    Console().print(summary(results.findings))
    built = results.guard.manifest.architecture
    own = shlex.quote(inputs[0]) if verb == "audit" else "FILE.py:FACTORY"
    given = "OUTPUTS" if built is None else "IMAGES" + (f" --model {own}" if built.is_users_own else "")
    print(printable(f"\nReport: {out / 'report.html'}\nGuard:  surefoot predict {shlex.quote(str(out))} {given}"))
    if failures := [f"surefoot: failed {line}." for check in checks for line in check.failures(results.findings)]:
        raise TurnedDown("\n".join(failures))


@contextmanager
def starting_up() -> Iterator[None]:
    """What imports make lives to the end. The garbage collector would spend a quarter of a short command on it."""
    with ExitStack() as afterwards:
        if "torch" not in sys.modules:  # otherwise the process is someone else's
            gc.disable()
            afterwards.callback(gc.enable)
            afterwards.callback(gc.freeze)
            atexit.register(gc.freeze)
        yield


def check_exist(*paths: str | Path) -> None:
    """A mistyped path need not wait for torch."""
    for path in paths:
        with reading(path):
            found = Path(path).expanduser().exists()
        if not found:
            raise InputError(f"{path} does not exist. Check the path.")


def run_name(words: str, *inputs: str | Path) -> str:
    """With a few digits that tell a/test.npz from b/test.npz, so that neither replaces the other's run."""
    places = "\0".join(str(Path(each).resolve()) for each in inputs)
    return re.sub(r"[^\w.+-]+", "-", words)[:80] + f"-{zlib.crc32(places.encode(errors='replace')):08x}"
