"""Runs `surefoot predict`, which writes a guard's answers for many files."""

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.output_file import OutputFile
from surefoot.data.saved.logits import Kind
from surefoot.engine.progress import Progress
from surefoot.guard.guard import Guard
from surefoot.guard.inputs import Opened
from surefoot.report.predictions import Summary, csv_writer, json_writer
from surefoot.tasks.answers import Answers, Row
from surefoot.tasks.postprocessor import MapRequest


def predict(
    guard: Guard,
    inputs: Sequence[str],
    progress: Progress,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    maps: Path | None = None,
    kind: Kind | None = None,
    images: Path | None = None,
    overwrite: bool = False,
) -> Summary:
    """Answer for files and folders. Whether the results may be written is settled before any image is answered.

    Args:
        guard: The guard that answers.
        inputs: Files and folders of images or, for a guard from `score`, of saved outputs.
        progress: Where to show the progress.
        csv: A file for all the rows. It appears only once it is whole.
        json: A file for the same rows and the survey. It too appears only once it is whole.
        maps: A folder for a segmenter's maps, or a detector's overlays.
        kind: What saved outputs are, where they do not say.
        images: The images that saved outputs are for: a second opinion looks at them, and boxes are drawn on them.
        overwrite: Replace files that were edited, or that hold the results for other inputs.
    """
    if csv and json and csv.resolve() == json.resolve():
        raise InputError(f"--csv and --json both name {csv}. Give each its own file.")
    to_embed, draw_on = (images, None) if guard.manifest.encoder else (None, images)
    if draw_on and not (maps and guard.manifest.architecture is None):
        raise InputError("--draw-on names the images of saved boxes, for --maps. Give both, or leave it out.")
    summary, opened = Summary(guard), guard.open(list(inputs), kind=kind, with_images=to_embed)
    wanted = ((csv_writer, csv, "--csv"), (json_writer, json, "--json"))
    files = {writer: _output_file(path.expanduser(), flag, opened, overwrite) for writer, path, flag in wanted if path}
    request = maps and MapRequest(
        maps.expanduser(), opened.files, guard.method, overwrite, draw_on and draw_on.expanduser()
    )
    write_maps = request and guard.postprocessor.map_writer(request)
    with ExitStack() as stack:
        writers = [stack.enter_context(writer(file, summary)) for writer, file in files.items()]
        advance = stack.enter_context(progress.step("Answering", len(opened.files)))
        # Rows that are listed worst first wait in a nameless database, which spills to disk, so that memory stays flat.
        waiting = stack.enter_context(closing(sqlite3.connect("")))
        waiting.execute("CREATE TABLE rows (rank, row)")

        def write_row(row: Row) -> None:
            for write in (*writers, summary.add):
                write(row)

        def written() -> Iterator[Answers]:
            for answers in guard.answer_all(opened):
                for row in answers.rows():
                    if (rank := answers.rank(row)) is None:
                        write_row(row)
                    else:
                        waiting.execute("INSERT INTO rows VALUES (?, ?)", (rank, pickle.dumps(row)))
                summary.errors += answers.errors.values()
                if write_maps and not answers.errors:  # an unreadable image comes in a part of its own
                    write_maps(answers)
                advance(len(answers))
                yield answers

        summary.survey = guard.survey(written())
        for (row,) in waiting.execute("SELECT row FROM rows ORDER BY rank, rowid"):
            write_row(pickle.loads(row))
            summary.worst_first = True
    return summary


def _output_file(path: Path, flag: str, opened: Opened, overwrite: bool) -> OutputFile:
    """Tie an output file to the inputs. They count as the same if their names, sizes and modification times are."""
    stamps, own = [], path.stat() if path.is_file() else None
    for source in opened.sources:
        with suppress(OSError):  # such a file is referred as unreadable
            status = source.stat()
            stamps.append(f"{source.absolute()} {status.st_size} {status.st_mtime_ns}")
            if own and (own.st_size, own.st_ino) == (status.st_size, status.st_ino) and path.samefile(source):
                raise InputError(f"{path} is one of the inputs. Give {flag} another file.")
    return OutputFile(path, flag, digest("\0".join(stamps).encode(errors="replace")), overwrite)
