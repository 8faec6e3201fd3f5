"""Findings made from real metrics over seeded outputs."""

import base64
import io
import json
import shlex
from dataclasses import replace

import torch
from PIL import Image

from surefoot.core.exhibits import Gallery, Picture, Profile, Table
from surefoot.core.metric import Layout, Outcomes
from surefoot.data.splits import block_count
from surefoot.engine.findings import CLEAN, Advice, Choice, Condition, Findings, MethodInfo, Sweep
from surefoot.metrics.calibration import Calibration
from surefoot.metrics.intervals import resample
from surefoot.metrics.means import Means
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.ood import separation
from surefoot.metrics.per_class import Confusion
from surefoot.metrics.ranking import ExactRanking


def calibrated(images=2000, classes=5, seed=0, spread=3.0):
    """Logits, and labels drawn from them: a perfectly calibrated model."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(images, classes, generator=generator) * spread
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def noisy(logits, amount, seed=1):
    return logits + amount * torch.randn(logits.shape, generator=torch.Generator().manual_seed(seed))


def resampling(groups):
    return resample(block_count(groups), groups)


def evaluate(logits, truth, groups=None, top1=False):
    groups, log_probs = groups or len(truth), logits.double().log_softmax(1)
    confidence, predicted = log_probs.exp().max(1)
    correct, positions = predicted == truth, torch.arange(len(truth))
    losses = {"hit_nll": -torch.where(correct, confidence, 1 - confidence).clamp(min=1e-12).log()}
    if not top1:
        losses["nll"] = -log_probs[positions, truth]
    blocks, rank = positions % block_count(groups), confidence.logit(1e-12)
    metric_set = MetricSet([Means, Calibration, ExactRanking, Confusion], Layout(logits.shape[1], block_count(groups)))
    metric_set.update([Outcomes(confidence, rank, correct, predicted, positions, blocks, truth, losses)])
    return metric_set.compute(resampling(groups))


def picture(caption):
    file = io.BytesIO()
    Image.linear_gradient("L").resize((32, 32)).save(file, "PNG")
    return Picture("data:image/png;base64," + base64.b64encode(file.getvalue()).decode(), caption)


def run(outputs, truth, *, shifted=None, ood=None, passes=None, groups=None, top1=False, choose=None, **fields):
    """`outputs`: method -> logits. `shifted`: (shift, strength) -> the baseline's logits. `ood`: name -> logits."""
    baseline, passes, shifted, ood = next(iter(outputs)), passes or {}, shifted or {}, ood or {}
    classes, groups = outputs[baseline].shape[1], groups or len(truth)
    evaluations = {(name, CLEAN): evaluate(logits, truth, groups, top1) for name, logits in outputs.items()}
    for (shift, strength), logits in shifted.items():
        evaluations[baseline, Condition("test", shift, strength)] = evaluate(logits, truth, groups, top1)
    for name, logits in ood.items():
        outside = evaluate(logits, torch.zeros(len(logits), dtype=torch.int64))
        inside = evaluations[baseline, CLEAN]
        evaluations[baseline, Condition(name)] = separation(
            inside, resampling(groups), outside, resampling(len(logits))
        )
    ranked_by = "hit_nll" if top1 else "nll"

    def choice(names):
        best = min(names, key=lambda name: evaluations[name, CLEAN].metrics[ranked_by].value)
        return Choice(choose or best, best, (best,))

    swept = ("accuracy", "confidence", "ece", "nll")
    findings = Findings(
        title="A seeded run",
        profile=Profile("classification", "images", "accuracy", ranked_by, (*swept, "auroc"), swept, 1 / classes),
        classes=tuple(f"class {index}" for index in range(classes)),
        methods=tuple(
            MethodInfo(n, "", passes.get(n, 1), passes.get(n, 1), passes.get(n, 1) - 1, None) for n in outputs
        ),
        evaluations=evaluations,
        advice=Advice(choice([name for name in outputs if name not in passes]), choice(outputs), "test"),
        images={"test": len(truth)},
        groups=groups,
        sweeps=tuple(
            Sweep(shift, "level", tuple(x for name, x in shifted if name == shift), (picture("clean"),))
            for shift in dict.fromkeys(name for name, _ in shifted)
        ),
        ood=tuple(ood),
    )
    return replace(findings, **fields)


def full_run(text="plain"):
    """A run with every part, and `text` wherever a user's own words can stand."""
    logits, truth = calibrated()
    rough = noisy(logits, 1.5)
    findings = run(
        {"vanilla": rough * 2, f"{text}+temperature": rough * 0.75, "ensemble": logits},
        truth,
        shifted={("noise", 0.05): rough * 2, ("noise", 15): noisy(rough, 4, 2) * 2, (text, 1): noisy(rough, 3, 3)},
        ood={text: calibrated(500, seed=5, spread=2)[0]},
        passes={"ensemble": 5},
        title=text,
        classes=(text, "b", "c", "d", "e"),
        skipped={text: text},
        tables=(Table("rows", text, text, (text, "count", "share"), tuple((text, n, n / 7) for n in range(30))),),
        galleries=(Gallery(text, text, (picture(text),) * 3),),
        seen=picture(text),
        assumed=True,
        warnings=(text,),
        notes=(text,),
        command=shlex.join(["surefoot", "score", text]),
        settings=json.dumps({"title": text}),
        versions={text: text},
    )
    return replace(
        findings, methods=tuple(replace(m, description=text, seconds=m.passes / 800) for m in findings.methods)
    )
