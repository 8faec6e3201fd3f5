"""A guard's answers over time: the share that it accepts, the drift test and the mix of classes, period by period."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from surefoot.conformal.bounds import Array
from surefoot.guard import drift
from surefoot.guard.class_mix import ClassMix, ClassShare, answer_sums
from surefoot.guard.guard import Guard
from surefoot.monitoring.evidence import ACCEPTED, CONFIDENCE, LABEL, SOURCE, TIME, TRAFFIC_COLUMNS, WEIGHT, Traffic

MINUTE, HOUR, DAY = 60, 3600, 86400

_KEPT_A_DAY = 2000
_MOST_PERIODS, _FEWEST_IMAGES = 120, 30
# The chances of a false alarm in one period. A history is looked at daily, and 365 times their sum is under 5%.
_LEVEL_OF_MIX, _LEVEL_OF_SIGNALS = 1e-4, 3e-5


class Period(NamedTuple):
    """The answers of one stretch of time."""

    start: float  # in seconds since 1970, as is the end
    end: float
    images: int
    answered: float
    survey: drift.Survey
    gaps: dict[str, float]  # each signal's distance from the baseline, as a share of what counts as drift


def thinned(traffic: Traffic) -> Array:
    """Return the rows to store: about `_KEPT_A_DAY` random ones of each day at most, weighted to stand for the rest.

    The accepted answers and the others are weighted apart, so that the share which was accepted stays exact.
    """
    days = traffic.rows[:, TIME] // DAY
    order = np.lexsort((traffic.keys, days))  # keys are hashes, so their order is a random one
    _, first, counts = np.unique(days[order], return_index=True, return_counts=True)
    rows = traffic.rows[order]
    kept = np.arange(len(rows)) - np.repeat(first, counts) < _KEPT_A_DAY
    cells = 2 * np.repeat(np.arange(len(counts)), counts) + (rows[:, ACCEPTED] > 0)
    kept[np.unique(cells, return_index=True)[1]] = True
    whole, part = (np.bincount(cells, rows[:, WEIGHT] * among)[cells[kept]] for among in (1, kept))
    rows = rows[kept]
    rows[:, WEIGHT] *= whole / part.clip(min=1e-9)
    return rows


def period_length(times: Sequence[float] | Array) -> int:
    """Choose the seconds of a period, so that these times fall into a number of them that a chart can show."""
    span = np.ptp(times) if len(times) else 0
    return next((each for each in (MINUTE, HOUR, DAY, 7 * DAY) if span <= _MOST_PERIODS * each), 30 * DAY)


def periods_of(guard: Guard, rows: Array) -> list[Period]:
    """Divide stored rows into periods. One with too few images to judge is joined to the next."""
    if not len(rows):
        return []
    rows = _of_one_source_a_day(rows[rows[:, TIME].argsort(kind="stable")])
    ends = np.flatnonzero(np.diff(rows[:, TIME] // period_length(rows[:, TIME]))) + 1
    so_far, cuts = np.append(0, rows[:, WEIGHT].cumsum()), [0]
    for end in ends.tolist():
        if so_far[end] - so_far[cuts[-1]] >= _FEWEST_IMAGES and so_far[-1] - so_far[end] >= drift.FEWEST_IMAGES:
            cuts.append(end)
    return [_period(guard, part) for part in np.split(rows, cuts[1:])]


def onset_of_drift(periods: Sequence[Period]) -> Period | None:
    """If the latest period that could be tested has drifted, return the first of the unbroken run of such periods."""
    tested = (each for each in reversed(periods) if each.survey.drifted is not None)
    drifting = list(takewhile(lambda each: each.survey.drifted, tested))
    return drifting[-1] if drifting else None


def _of_one_source_a_day(rows: Array) -> Array:
    """A day's labelled and reviewed images are among those in its log, so only its fullest kind of source is used."""
    days, day = np.unique(rows[:, TIME] // DAY, return_inverse=True)
    source = rows[:, SOURCE].astype(int)
    counts = np.zeros((len(days), source.max() + 1))
    np.add.at(counts, (day, source), 1)
    return np.asarray(rows[source == counts.argmax(1)[day]])


def _period(guard: Guard, rows: Array) -> Period:
    table, names = torch.from_numpy(rows.copy()), drift.names(guard.baseline)
    columns = zip(names, table[:, len(TRAFFIC_COLUMNS) :].float().T, strict=True)
    signals = {name: known for name, each in columns if len(known := each[each.isfinite()]) >= drift.FEWEST_IMAGES}
    labelled, mix = table[(table[:, LABEL] >= 0) & table[:, CONFIDENCE].isfinite()], ClassMix.of(guard.baseline)
    shares: tuple[ClassShare, ...] = ()
    if mix and len(labelled) >= drift.FEWEST_IMAGES:
        sums = answer_sums(labelled[:, LABEL].long(), labelled[:, CONFIDENCE], len(guard.classes))
        shares = mix.estimate(sums, len(labelled), guard.classes, _LEVEL_OF_MIX)
    gaps, screening = drift.gaps(signals, guard.baseline, _LEVEL_OF_SIGNALS), guard.postprocessor.task.profile.screening
    found, images = drift.changes(gaps, shares), round(rows[:, WEIGHT].sum())
    positive = guard.classes[screening.positive] if screening else ""
    drifted = bool(found) if signals or found else None
    survey = drift.Survey(images, guard.postprocessor.quality, None, drifted, found, 0, shares, positive)
    answered = float(np.average(rows[:, ACCEPTED], weights=rows[:, WEIGHT]))
    return Period(float(rows[0, TIME]), float(rows[-1, TIME]), images, answered, survey, gaps)
