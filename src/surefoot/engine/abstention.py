"""The figures that are read off finished evaluations: abstention on the pure set, and all that unknown sets give."""

from collections.abc import Mapping

from surefoot.core.tally import Evaluation
from surefoot.engine.evaluation import Trial
from surefoot.engine.findings import CLEAN, Condition
from surefoot.engine.fitting import Method
from surefoot.engine.settings import Settings
from surefoot.metrics.abstention import on_mix, on_pure_set
from surefoot.metrics.ood import separation

_LOG_ODDS = ("", "gate")  # a network's own score is a log-odds too


def with_abstention(
    evaluations: Mapping[tuple[str, Condition], Evaluation],
    methods: Mapping[str, Method],
    trials: Mapping[Condition, Trial],
    settings: Settings,
) -> dict[tuple[str, Condition], Evaluation]:
    terms, test, found = settings.terms, trials[CLEAN], dict(evaluations)
    draws = test.resampling(settings.seed)
    for name, method in methods.items():
        is_log_odds = method.entrant.recipe.score in _LOG_ODDS
        clean = found[name, CLEAN] | on_pure_set(found[name, CLEAN], draws, terms, is_log_odds)
        found[name, CLEAN] = clean
        for condition, trial in trials.items():
            if trial.scope == "unlabelled":
                sets = clean, draws, found[name, condition], trial.resampling(settings.seed)
                weight = terms.weight(len(test.feed), len(trial.feed))
                found[name, condition] = separation(*sets) | on_mix(*sets, terms, weight)
    return found
