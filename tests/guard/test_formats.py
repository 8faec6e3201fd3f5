import json
from pathlib import Path

import pytest
import torch

from surefoot import Guard, Results
from surefoot.core.predictions import Predictions
from surefoot.core.storage import grouped, read_entry
from surefoot.guard.stages import stages_from

OLD = Path(__file__).parent / "fixtures" / "version-0.1.0"  # written by that version, and never to be made again


def test_a_guard_of_a_built_in_network_in_the_first_format_still_gives_its_answers():
    home = Path(__file__).parent / "fixtures" / "format-1"
    rows = Guard.load(home)(home / "images").rows()
    for row, expected in zip(rows, json.loads((home / "answers.json").read_text()), strict=True):
        expected |= {"file": row["file"], "confidence": pytest.approx(expected["confidence"], abs=1e-4)}
        assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize("stage", stages_from(read_entry(OLD / "stages.safetensors")), ids=lambda stage: stage.name)
def test_every_stage_of_an_older_version_still_gives_its_outputs(stage):
    stored = grouped(read_entry(OLD / "outputs.safetensors").tensors)
    renamed = {"claimed": "top_label", "spreads": "channel_stds", "thumbnails": "downsampled", "grade": "expected_iou"}
    given = stored["claims" if stage.name.startswith(("graded", "platt")) else "images"]
    output = stage(Predictions(**{renamed.get(name, name): each for name, each in given.items()}))
    for name, expected in stored[stage.name].items():
        torch.testing.assert_close(
            {**vars(output), **output.extras}[renamed.get(name, name)], expected, atol=1e-4, rtol=1e-4
        )


def test_a_detectors_guard_of_an_older_version_still_gives_its_answers():
    boxes = {"boxes": torch.tensor([[0, 0, 10, 10]] * 3), "scores": [0.95, 0.7, 0.6], "labels": [3, 7, 9]}
    answers = Guard.load(OLD / "boxes")([boxes])
    assert answers.confidence[0].tolist() == pytest.approx([0.9782, 0.7939, 0.7100], abs=1e-4)
    assert answers.accepted[0].tolist() == [True, False, False]


def test_a_run_of_an_older_version_still_opens():
    results = Results.load(OLD / "run")
    assert (results["ece"], results["accuracy"]) == pytest.approx((0.163884, 0.825))
    assert "82.5%" in results._repr_html_()
