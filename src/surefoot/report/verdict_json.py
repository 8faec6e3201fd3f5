"""The verdict as data, for verdict.json. docs/verdict.md describes its keys."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from surefoot.core.metric import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.guard.info import GUARD, GuardInfo
from surefoot.report import slices
from surefoot.report.assessment.calibration import is_blind_to_mistakes
from surefoot.report.assessment.classes import ClassResult, Weakest, member_units
from surefoot.report.assessment.screening import screening_result
from surefoot.report.assessment.shifts import breaking_point, is_broken, promise_breaks_at
from surefoot.report.assessment.summary import Assessment
from surefoot.report.glossary import metric
from surefoot.report.words.conditions import measured_under
from surefoot.report.words.second_opinion import better_encoder, leaking_set
from surefoot.report.words.verdict import Verdict
from surefoot.report.words.wording import Point, sentences

FORMAT = 1  # raised when a key is removed or changes its meaning


def verdict_json(findings: Findings, verdict: Verdict) -> str:
    assessment = verdict.assessment
    fitness, calibration, breakage, *failures = map(_words, verdict.answers)
    content = {
        "surefoot_verdict": FORMAT,
        "title": findings.title,
        "task": findings.profile.task,
        "images": dict(findings.images),
        "groups": findings.groups,
        "repeats": findings.repeats,
        "headline": verdict.headline,
        "warnings": [_words(point) for point in verdict.warnings],
        "fitness": _fitness(findings, assessment) | {"text": fitness},
        "calibration": _calibration(findings, assessment) | {"text": calibration},
        "robustness": _robustness(findings) | {"text": breakage},
        "screening": _screening(findings),
        "failures": slices.as_json(findings) | {"text": sentences(*failures)},
        "second_opinion": {"suggested_for": leaking_set(findings), "better_accuracy": better_encoder(findings)},
        "action": _action(verdict),
        "guard": findings.guard and _guard(findings, findings.guard, assessment),
        "recalibration": _recalibration(findings, verdict),
        "input_notes": findings.input_notes,
        "alternatives": {
            "one_pass": findings.advice.one_pass and findings.advice.one_pass.method,
            "any_cost": findings.advice.any_cost.method,
            "given_up": findings.given_up,
            "text": [str(point) for point in verdict.alternatives],
        },
    }
    return json.dumps(_plain(content), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _words(point: Point) -> str:
    return sentences(point.lead, point.text, *point.items)


def _fitness(findings: Findings, assessment: Assessment) -> dict[str, Any]:
    fitness = assessment.fitness
    names = dict.fromkeys((findings.profile.quality, "accuracy", "dice", "recall"))
    return {
        "state": fitness.state,
        "metrics": {name: found for name in names if (found := findings.estimate(name)).defined},
        "commonest": fitness.commonest and asdict(fitness.commonest),
        "never_found": [result.name for result in fitness.never_found],
        "worst_class": _weakest(fitness.weakest),
        "support_units": member_units(findings),
        "classes": list(map(_class, fitness.classes)),
    }


def _class(result: ClassResult) -> dict[str, Any]:
    figures = {"name": result.name, "support": result.support, "recall": result.recall, "precision": result.precision}
    return figures | ({"iou": result.iou} if result.iou else {})


def _weakest(weakest: Weakest | None) -> dict[str, Any] | None:
    if weakest is None:
        return None
    result = weakest.result
    return {"name": result.name, "support": result.support, "missed": result.missed, "stands_out": weakest.stands_out}


def _calibration(findings: Findings, assessment: Assessment) -> dict[str, Any]:
    calibration = assessment.calibration
    return {
        "state": calibration.state,
        "ece": calibration.error,
        "on_foreground": calibration.on_foreground,
        "ece_if_calibrated": calibration.error_if_calibrated,
        "confidence": calibration.confidence,
        "accuracy": calibration.accuracy,
        "images_needed": calibration.images_needed,
        "auroc": findings.estimate("auroc"),
        "blind_to_mistakes": is_blind_to_mistakes(findings),
    }


def _robustness(findings: Findings) -> dict[str, Any]:
    shifts = []
    for sweep in findings.sweeps:
        found = breaking_point(findings, sweep)
        harmed = {name: {"clean": pair[0], "shifted": pair[1]} for name, pair in found.harmed.items()} if found else {}
        tried = {"shift": sweep.shift, "unit": sweep.unit, "strengths": sweep.strengths}
        tried |= {key: getattr(sweep, key) for key in ("images", "planned", "left_out", "bfloat16")}
        shifts.append(tried | {"breaks_at": found and found.strength, "harmed": harmed})
    unknowns = [
        {
            "set": name,
            "ood_auroc": findings.estimate("ood_auroc", condition=Condition(name)),
            "mixed_error": findings.estimate("mixed_error", GUARD, Condition(name)),
            "accepted_by_guard": findings.estimate("answered", GUARD, Condition(name)),
        }
        for name in findings.ood
    ]
    return {"shifts": shifts, "unknowns": unknowns}


def _screening(findings: Findings) -> dict[str, Any] | None:
    if (result := screening_result(findings)) is None:
        return None
    costs = result.terms.costs
    model, guard = (
        {name: estimate for name, estimate in each.metrics.items() if metric(name).topic == "classes"}
        for each in (result.model, result.guard)
    )
    return {
        "positive": result.name,
        "prevalence": result.prevalence,
        "test_prevalence": result.test_prevalence,
        "costs": costs and asdict(costs),
        "thresholds": costs and dict(zip(("no", "yes"), costs.thresholds, strict=True)),
        "model": model,
        "guard": guard,
    }


def _recalibration(findings: Findings, verdict: Verdict) -> dict[str, Any] | None:
    if (old := findings.recalibration) is None or verdict.changed is None:
        return None
    figures = {name: Estimate(*each) for name, each in old.figures.items() if ":" not in name or "missed:" in name}
    return {"old_guard_id": old.guard_id, "old_guard": figures, "text": _words(verdict.changed)}


def _action(verdict: Verdict) -> dict[str, Any] | None:
    if (action := verdict.assessment.action) is None or (step := verdict.step) is None:
        return None
    return {
        "kind": action.kind,
        "deploy": action.kind == "use_guard",
        "classes": [result.name for result in action.classes],
        "command": step.command or None,
        "text": sentences(_words(step.point), *(f"{fact.label}: {_words(fact)}" for fact in step.facts)),
    }


def _guard(findings: Findings, guard: GuardInfo, assessment: Assessment) -> dict[str, Any]:
    measured, thresholds = findings.evaluations[GUARD, CLEAN].metrics, assessment.thresholds
    assert thresholds is not None
    promises = [
        {
            "metric": promise.metric,
            "asked": promise.asked,
            "bound": promise.bound,
            "kept": promise.kept,
            "images_needed": promise.needed,
            "may_be_out_of_reach": promise.may_be_out_of_reach,
            "measured": findings.estimate(promise.metric, GUARD),
            "contradicted": is_broken(findings, promise, CLEAN),
            "conditions": [
                asdict(each) | {"kept": each in promise.met, "measured": measured_under(findings, promise, each)}
                for each in promise.conditions
            ],
            "breaks_at": {
                sweep.shift: where.strength
                for sweep in findings.sweeps
                if (where := promise_breaks_at(findings, sweep, promise))
            },
        }
        for promise in guard.promises
    ]
    return {
        "method": guard.method,
        "units": guard.units,
        "metrics": {name: estimate for name, estimate in measured.items() if ":" not in name},
        "worst_class": _weakest(assessment.most_missed),
        "promises": promises,
        "threshold_setting": thresholds.setting,
        "thresholds": [
            {
                "threshold": row.threshold,
                "current": row.current,
                thresholds.share: row.answered,
                thresholds.outcome: row.outcome,
            }
            for row in thresholds.rows
        ],
    }


def _plain(value: Any) -> Any:
    """Convert a value for JSON. An estimate becomes an object, and an undefined number becomes null."""
    if isinstance(value, Estimate):
        value = {"value": value.value, "low": value.low, "high": value.high}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
