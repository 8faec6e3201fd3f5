import json
from pathlib import Path

import pytest

from surefoot import Guard
from surefoot.guard.manifest import FORMAT


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_guard_of_every_format_still_gives_its_answers(format):
    home = Path(__file__).parent / "fixtures" / f"format-{format}"
    rows = Guard.load(home)(home / "images").rows()
    for row, expected in zip(rows, json.loads((home / "answers.json").read_text()), strict=True):
        expected |= {"file": row["file"], "confidence": pytest.approx(expected["confidence"], abs=1e-4)}
        assert {name: row[name] for name in expected} == expected
