from dataclasses import replace

import torch
from report.runs import calibrated, run

from surefoot.core.metric import Estimate, Evaluation
from surefoot.engine.advice import advise

LOGITS, TRUTH = calibrated(5000)


def test_any_cost_never_buys_less_than_one_pass():
    findings = run(dict.fromkeys(("vanilla", "cooled", "ensemble"), LOGITS[:200]), TRUTH[:200], passes={"ensemble": 5})
    luck = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    losses = {"vanilla": (1.0, 0), "cooled": (0.95, 0.001), "ensemble": (0.9, 0.2)}  # each with its paired error
    judged = {name: Evaluation({"nll": Estimate(x, draws=x + error * luck)}) for name, (x, error) in losses.items()}
    advice = advise(findings.methods, judged, findings.profile, findings.resampling, "test")
    assert advice.any_cost.best == "ensemble"  # but by too unsteady a margin to beat even vanilla
    assert advice.one_pass.method == advice.any_cost.method == "cooled"


def test_nobody_is_told_to_pay_for_a_method_that_is_only_too_noisy_to_lose():
    names = ("vanilla", "retrained", "ensemble")
    findings = run(dict.fromkeys(names, LOGITS[:200]), TRUTH[:200], passes={"ensemble": 5})
    methods = [replace(each, trainings=int(each.name != "vanilla")) for each in findings.methods]
    luck = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    losses = {"vanilla": (1.0, 0), "retrained": (1.02, 0.2), "ensemble": (0.9, 0.001)}
    judged = {name: Evaluation({"nll": Estimate(x, draws=x + error * luck)}) for name, (x, error) in losses.items()}
    advice = advise(methods, judged, findings.profile, findings.resampling, "test")
    assert "retrained" in advice.any_cost.tied
    assert (advice.one_pass.method, advice.any_cost.method) == ("vanilla", "ensemble")
