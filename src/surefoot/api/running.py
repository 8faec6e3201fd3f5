"""What surrounds every run: its folder, the conditions that it must meet, and where its files go if it fails one."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from surefoot.core.errors import InputError
from surefoot.core.storage import AnyPath
from surefoot.core.user_code import FUNCTION_ADDRESS
from surefoot.engine.findings import Findings
from surefoot.engine.progress import Plan, Progress
from surefoot.engine.run_folder import RunFolder
from surefoot.engine.runs import Run
from surefoot.guard.guard import Guard
from surefoot.invocation import COMMAND, warn
from surefoot.report.checks import Check, failed_conditions
from surefoot.results import Results


def carry_out(
    work: Callable[[RunFolder | None, Progress], Run],
    fail_if: str | Sequence[str] | None,
    out: AnyPath | None,
    progress: bool,
) -> Results:
    """Do the work, judge it by its conditions and promises, and save it in `out` if that is given."""
    checks = [Check.parse(each) for each in ([fail_if] if isinstance(fail_if, str) else fail_if or ())]
    shown = _shown_progress(progress, checks)
    with nullcontext() if out is None else closing(RunFolder(Path(out).expanduser(), shown)) as folder:
        with torch.inference_mode(False), torch.enable_grad():  # whatever loop the caller is in
            findings, guard = work(folder, shown)
        architecture = guard.manifest.architecture
        needs_model = architecture is not None and architecture.is_users_own
        findings = replace(findings, command=COMMAND.get(), guard_needs_model=needs_model)
        lines = [*failed_conditions(findings, checks), *_loading_failures(guard, findings)]
        results = Results(findings, made_guard=guard, failed=tuple(f"failed {line}." for line in lines))
        for line in results.failed:
            warn(line)
        return results if folder is None else _save(results, folder)


def _save(results: Results, folder: RunFolder) -> Results:
    """A run that failed never takes the place of another run's guard."""
    with folder.claimed():
        target = folder.folder_for_failure(results.findings) if results.failed else folder.path
        saved = results.save(target)
    if target != folder.path:
        saved = replace(saved, not_replaced=folder.path)
        warn(saved.notice)
    return saved


def _loading_failures(guard: Guard, findings: Findings) -> list[str]:
    """A guard that cannot be loaded is found now, and not on the day that it is deployed."""
    name = json.loads(findings.settings)["model"]["name"]
    try:
        guard.check_loads(name if re.fullmatch(FUNCTION_ADDRESS, name, re.IGNORECASE) else None)
    except InputError as error:
        return [f"to load the guard again, so it cannot be deployed: {str(error).rstrip('.')}"]
    return []


def _shown_progress(visible: bool, checks: Sequence[Check]) -> Progress:
    if not visible:
        return _CheckingProgress(Progress(), checks)
    from surefoot.progress_display import TerminalProgress

    return _CheckingProgress(TerminalProgress(), checks)


class _CheckingProgress(Progress):
    """The engine announces its plan before it starts any work, which is when the conditions' names are checked."""

    def __init__(self, shown: Progress, checks: Sequence[Check]) -> None:
        self._shown, self._checks = shown, checks

    def plan(self, plan: Plan) -> None:
        for check in self._checks:
            check.check_names(plan)
        self._shown.plan(plan)

    def step(self, title: str, images: int) -> AbstractContextManager[Callable[[int], None]]:  # type: ignore[override]
        return self._shown.step(title, images)
