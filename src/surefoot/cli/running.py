"""A run from the command line: its folder, its summary, and whether it failed."""

import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.cli.start_up import starting_up
from surefoot.core.errors import printable

if TYPE_CHECKING:
    from surefoot.results import Results


class TurnedDown(Exception):
    """A --fail-if condition holds, or the guard is not what was asked for."""


def run_verb(
    verb: str,
    name: str,
    *inputs: Any,
    out: Path | None,
    assignments: list[str] | None = None,
    **options: Any,
) -> None:
    """Call the API's verb with the flags that were given. `name` is that of the default folder."""
    with starting_up():
        from rich.console import Console

        from surefoot import api
        from surefoot.engine.study_file import parse_assignments
        from surefoot.report.terminal import summary

    options = {key: value for key, value in options.items() if value is not None}
    if assignments:
        options["settings"] = parse_assignments(assignments)
    out = out or Path("runs", name)
    results: Results = getattr(api, verb)(*inputs, out=out, **options)
    assert results.folder is not None
    Console().print(summary(results.findings, results.folder), crop=False)
    print(printable(f"\nReport: {results.folder / 'report.html'}\n{results.notice}".rstrip()))
    if results.failed:
        raise TurnedDown("\n".join(f"surefoot: {line}" for line in results.failed))


def run_name(words: str, *inputs: str | Path) -> str:
    """With a few digits that tell a/test.npz from b/test.npz, so that neither replaces the other's run."""
    places = "\0".join(str(Path(each).resolve()) for each in inputs)
    return re.sub(r"[^\w.+-]+", "-", words)[:80] + f"-{zlib.crc32(places.encode(errors='replace')):08x}"
