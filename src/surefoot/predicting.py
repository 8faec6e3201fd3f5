"""The verb `predict`: a guard's answers for many files, written as they come."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.data.saved.logits import Kind
from surefoot.engine.progress import Progress
from surefoot.guard.guard import Guard
from surefoot.report.predictions import Summary, csv_writer, json_writer
from surefoot.tasks.answers import Answers


def predict(
    guard: Guard,
    inputs: Sequence[str],
    progress: Progress,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    maps: Path | None = None,
    kind: Kind | None = None,
) -> Summary:
    """The CSV and JSON files appear only once they are whole."""
    if csv and json and csv.resolve() == json.resolve():
        raise InputError(f"--csv and --json both name {csv}. Give each its own file.")
    summary = Summary(guard)
    with ExitStack() as stack:
        wanted = ((csv_writer, csv), (json_writer, json))
        writers = [stack.enter_context(writer(path.expanduser(), summary)) for writer, path in wanted if path]
        opened = guard.open(list(inputs), kind=kind)
        write_maps = maps and guard.serving.map_writer(maps.expanduser(), opened.files, guard.method)
        advance = stack.enter_context(progress.step("Answering", len(opened.files)))

        def written() -> Iterator[Answers]:
            for answers in (guard.answer(*part) for part in opened.batches):
                for row in answers.rows():
                    for write in (*writers, summary.add):
                        write(row)
                if write_maps:
                    write_maps(answers)
                advance(len(answers))
                yield answers

        summary.survey = guard.survey(written())
    return summary
