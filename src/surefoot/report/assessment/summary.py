"""All that the verdict rests on, gathered once."""

from dataclasses import dataclass

from surefoot.engine.findings import Findings
from surefoot.report.assessment.action import Action, choose_action
from surefoot.report.assessment.calibration import Calibration, assess_calibration
from surefoot.report.assessment.classes import Weakest, guard_results, weakest
from surefoot.report.assessment.fitness import Fitness, assess_fitness
from surefoot.report.assessment.thresholds import Thresholds, guard_thresholds


@dataclass(frozen=True)
class Assessment:
    fitness: Fitness
    calibration: Calibration
    thresholds: Thresholds | None
    most_missed: Weakest | None  # the class that is missed most with the guard in place
    action: Action | None


def assess(findings: Findings) -> Assessment:
    fitness, thresholds = assess_fitness(findings), guard_thresholds(findings)
    most_missed = weakest(findings, guard_results(findings))
    action = choose_action(findings, fitness, thresholds, most_missed)
    return Assessment(fitness, assess_calibration(findings), thresholds, most_missed, action)
