"""Which method to use: the cheapest that is not measurably worse than the best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from surefoot.core.exhibits import Profile
from surefoot.core.tally import Estimate, Evaluation, Resampling
from surefoot.engine.findings import Advice, Choice, MethodInfo
from surefoot.metrics.paired import measurably_higher


def advise(
    methods: Sequence[MethodInfo],
    judged: Mapping[str, Evaluation],
    profile: Profile,
    resampling: Resampling,
    basis: str,
) -> Advice:
    """Cost is counted, not timed, so that the advice is the same on every machine."""

    def estimates(metric: str, among: Sequence[MethodInfo]) -> list[Estimate]:
        return [judged[method.name].metrics.get(metric, Estimate(math.nan)) for method in among]

    if profile.selective:
        below_baseline = measurably_higher(estimates(profile.quality, methods), resampling)[0].tolist()
        methods = [method for method, barred in zip(methods, below_baseline, strict=True) if not barred]
    by_cost = sorted(methods, key=lambda method: (_cost(method), method.name.count("+")))
    losses = estimates(profile.ranked_by, by_cost)
    worse = measurably_higher(losses, resampling)

    def choose(among: list[int]) -> Choice:
        best = min(among, key=lambda index: losses[index].value if losses[index].defined else math.inf)
        tied, cheapest = [index for index in among if not worse[index, best]], among[0]
        # A method can tie with the best merely by being noisy, so a dearer one must also beat the cheapest.
        chosen = next(
            each for each in tied if _cost(by_cost[each]) == _cost(by_cost[cheapest]) or worse[cheapest, each]
        )
        return Choice(by_cost[chosen].name, by_cost[best].name, tuple(by_cost[index].name for index in tied))

    single = [index for index, method in enumerate(by_cost) if method.passes == 1]
    one_pass = choose(single) if single else None
    # A method that one pass measurably beats is out, even where the best of all is too noisy to be told from it.
    beaten = {index for index in single if one_pass and by_cost[index].name not in one_pass.tied}
    any_cost = choose([index for index in range(len(by_cost)) if index not in beaten])
    if one_pass and any_cost.method in one_pass.tied:  # one pass is enough to keep up with the best of all
        one_pass = replace(one_pass, method=any_cost.method)
    return Advice(one_pass, any_cost, basis)


def _cost(method: MethodInfo) -> tuple[int, int, int]:
    return method.networks, method.passes, method.trainings
