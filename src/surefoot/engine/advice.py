"""Which method to use: the cheapest that is not measurably worse than the best."""

import math
from collections.abc import Mapping, Sequence

from surefoot.core.tally import Estimate, Resampling
from surefoot.engine.findings import Advice, Choice, MethodInfo
from surefoot.metrics.paired import measurably_higher


def advise(methods: Sequence[MethodInfo], losses: Mapping[str, Estimate], resampling: Resampling, basis: str) -> Advice:
    """Cost is counted, not timed, so that the advice is the same on every machine."""
    by_cost = sorted(methods, key=lambda method: (method.networks, method.passes, method.trainings, "+" in method.name))
    names = [method.name for method in by_cost]
    worse = measurably_higher([losses[name] for name in names], resampling)

    def choose(among: list[int]) -> Choice:
        best = min(among, key=lambda index: losses[names[index]].value if losses[names[index]].defined else math.inf)
        tied = tuple(names[index] for index in among if not worse[index, best])
        return Choice(tied[0], names[best], tied)

    single = [index for index, method in enumerate(by_cost) if method.passes == 1]
    return Advice(choose(single) if single else None, choose(list(range(len(names)))), basis)
