"""Runs `surefoot predict`, which writes a guard's answers for many files."""

import pickle
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import combinations
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.data.saved.logits import Kind
from surefoot.engine.progress import Progress
from surefoot.guard.guard import Guard
from surefoot.report.predictions import Summary, csv_writer, json_writer
from surefoot.report.result_file import result_file
from surefoot.report.review.writing import ReviewRequest, ReviewWriter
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
    review: ReviewRequest | None = None,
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
        review: Where to write a queue of the referred images, for a person to review.
        kind: What saved outputs are, where they do not say.
        images: The images that saved outputs are for: for a second opinion, a review or the overlays of boxes.
        overwrite: Replace files that were edited, or that hold the results for other inputs.
    """
    named = [(csv, "--csv"), (json, "--json"), *(review.files if review else ())]
    for (first, flag), (second, other) in combinations(named, 2):
        if first and second and first.expanduser().resolve() == second.expanduser().resolve():
            raise InputError(f"{flag} and {other} both name {first}. Give each its own file.")
    to_embed, draw_on = (images, None) if guard.manifest.encoder else (None, images)
    if draw_on and not ((maps or review) and guard.manifest.architecture is None):
        raise InputError(
            "--images, or --draw-on, names the images of saved outputs for --maps or --review. Leave it out."
        )
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        opened = guard.open(list(inputs), kind=kind, with_images=to_embed)
    summary = Summary(guard, warnings=[str(each.message) for each in caught])
    wanted = ((csv_writer, csv, "--csv"), (json_writer, json, "--json"))
    files = {writer: result_file(path.expanduser(), flag, opened, overwrite) for writer, path, flag in wanted if path}
    request = maps and MapRequest(
        maps.expanduser(), opened.files, guard.method, overwrite, draw_on and draw_on.expanduser()
    )
    write_maps = request and guard.postprocessor.map_writer(request)
    with ExitStack() as stack:
        reviewing = review and stack.enter_context(closing(ReviewWriter(review, guard, opened, images, overwrite)))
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
                if reviewing:
                    reviewing.queue.add(answers)
                advance(len(answers))
                yield answers

        summary.survey = guard.survey(written())
        for (row,) in waiting.execute("SELECT row FROM rows ORDER BY rank, rowid"):
            write_row(pickle.loads(row))
            summary.worst_first = True
        if reviewing:
            reviewing.write()
            summary.review = reviewing.in_words
    return summary
