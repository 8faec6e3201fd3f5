"""Gathers all the conclusions that the verdict rests on."""

from dataclasses import dataclass

from surefoot.engine.findings import Findings
from surefoot.report.assessment.action import Action, choose_action
from surefoot.report.assessment.calibration import CalibrationVerdict, assess_calibration
from surefoot.report.assessment.classes import Weakest, guard_results, weakest
from surefoot.report.assessment.fitness import Fitness, assess_fitness
from surefoot.report.assessment.thresholds import ThresholdOptions, guard_thresholds


@dataclass(frozen=True)
class Assessment:
    """The conclusions about one run."""

    fitness: Fitness
    calibration: CalibrationVerdict
    thresholds: ThresholdOptions | None
    most_missed: Weakest | None  # the class that is missed most with the guard in place
    action: Action | None


def assess(findings: Findings) -> Assessment:
    fitness, thresholds = assess_fitness(findings), guard_thresholds(findings)
    most_missed = weakest(findings, guard_results(findings))
    action = choose_action(findings, fitness, thresholds, most_missed)
    return Assessment(fitness, assess_calibration(findings), thresholds, most_missed, action)
