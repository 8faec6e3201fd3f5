"""docs/api.md is current, everything public documents its arguments, and the examples run."""

import doctest
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import surefoot
from surefoot.calibration.registry import CALIBRATORS
from surefoot.metrics.registry import METRICS
from surefoot.ood.registry import SCORES
from surefoot.shifts.registry import SHIFTS

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "write_api_reference.py")))
PUBLIC = {name: each for module in script.MODULES for name, each in script.public_objects(module).items()}
ASSUMED = {"torch": torch, "nn": torch.nn} | {name: getattr(surefoot, name) for name in surefoot.__all__}
# Nobody calls these: one is raised, and the other can only be fitted by a run.
WITHOUT_EXAMPLES = {"surefoot.InputError", "surefoot.calibration.ShiftAware"}


def with_members(name):
    return {name: PUBLIC[name]} | {f"{name}.{key}": each for key, each in script.public_members(PUBLIC[name]).items()}


def undocumented(target):
    if not inspect.getdoc(target):
        return ["a docstring"]
    return [each.name for each in script.parameters(target) if each.name not in script.documented_arguments(target)]


def test_the_page_is_up_to_date():
    assert script.PAGE.read_text(encoding="utf-8") == script.reference(), "Run: make docs"


def test_a_missing_argument_is_noticed():
    def function(logits, bins, *names):
        """Mentions bins only here.

        Args:
            logits: Described over
                two lines, bins: included.
            *names: Described.
        """

    assert undocumented(function) == ["bins"]


def test_every_argument_is_documented():
    everything = (pair for name in PUBLIC for pair in with_members(name).items())
    assert {name: missing for name, target in everything if (missing := undocumented(target))} == {}


@pytest.mark.parametrize("name", [*PUBLIC, *(module.__name__ for module in script.MODULES)])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    targets = with_members(name) if name in PUBLIC else {name: next(m for m in script.MODULES if m.__name__ == name)}
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    registered = [(registry, dict(registry)) for registry in (CALIBRATORS, SCORES, METRICS, SHIFTS)]
    try:
        for key, target in targets.items():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                example = doctest.DocTestParser().get_doctest(
                    inspect.getdoc(target) or "", dict(ASSUMED), key, None, None
                )
                runner.run(example, out=report.append)
    finally:
        for registry, before in registered:  # The examples of plug-ins register things.
            for added in set(registry) - set(before):
                del registry[added]
    assert not runner.failures, "".join(report)
    assert runner.tries or name not in PUBLIC or name in WITHOUT_EXAMPLES, "It has no example."
