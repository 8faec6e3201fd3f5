"""Evaluations and findings as tensors with JSON, and back."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any, get_type_hints

import pydantic
import torch

from surefoot.core.metric import Estimate, Evaluation
from surefoot.core.storage import Entry, grouped, prefixed
from surefoot.engine.findings import Condition, Findings


def evaluation_entry(evaluation: Evaluation) -> Entry:
    draws = {name: estimate.draws for name, estimate in evaluation.metrics.items() if estimate.draws is not None}
    metrics = {name: [estimate.value, estimate.low, estimate.high] for name, estimate in evaluation.metrics.items()}
    return Entry(prefixed("draws", draws) | prefixed("details", evaluation.details), metrics)


def evaluation_from(entry: Entry) -> Evaluation:
    parts = grouped(entry.tensors)
    draws: Mapping[str, torch.Tensor] = parts.get("draws", {})
    metrics = {name: replace(Estimate(*numbers), draws=draws.get(name)) for name, numbers in entry.info.items()}
    return Evaluation(metrics, parts.get("details", {}))


def findings_entry(findings: Findings) -> Entry:
    info = {name: adapter.dump_python(getattr(findings, name)) for name, adapter in _adapters().items()}
    tensors: dict[str, torch.Tensor] = {}
    info["evaluations"] = []
    for number, ((method, condition), evaluation) in enumerate(findings.evaluations.items()):
        entry = evaluation_entry(evaluation)
        tensors |= prefixed(str(number), entry.tensors)
        info["evaluations"].append([method, condition, entry.info])
    return Entry(tensors, info)


def findings_from(entry: Entry) -> Findings:
    tensors, info = entry
    parts = grouped(tensors)
    evaluations = {
        (method, Condition(*condition)): evaluation_from(Entry(parts.get(str(number), {}), metrics))
        for number, (method, condition, metrics) in enumerate(info["evaluations"])
    }
    # A run of an earlier version lacks the newer fields, which then take their defaults.
    plain = {name: adapter.validate_python(info[name]) for name, adapter in _adapters().items() if name in info}
    return Findings(evaluations=evaluations, **plain)


@cache
def _adapters() -> dict[str, pydantic.TypeAdapter[Any]]:
    types = get_type_hints(Findings)
    return {
        field.name: pydantic.TypeAdapter(types[field.name]) for field in fields(Findings) if field.name != "evaluations"
    }
