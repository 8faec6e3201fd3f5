"""Which method to use: the cheapest that harms no class and is not measurably worse than the best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from surefoot.core.exhibits import Profile
from surefoot.core.metric import Estimate, Evaluation, Resampling
from surefoot.engine.findings import Advice, Choice, MethodInfo, PassedOver
from surefoot.methods import MethodSpec, free_calibrators
from surefoot.metrics.class_losses import ClassLoss, worst_class_loss
from surefoot.metrics.paired import measurably_higher


def advise(
    methods: Sequence[MethodInfo],
    judged: Mapping[str, Evaluation],
    profile: Profile,
    resampling: Resampling,
    basis: str,
) -> Advice:
    """Choose a method among those that need one pass, and one among all.

    Cost is counted, not timed, so that the advice is the same on every machine.

    Args:
        methods: The run's methods, the baseline first.
        judged: Each method's evaluation on the images that the advice rests on.
        profile: The task's, which names the loss that methods are ranked by.
        resampling: The one that those evaluations were made with.
        basis: Which images those are: "validation" or "test".
    """

    def estimates(metric: str, among: Sequence[MethodInfo]) -> list[Estimate]:
        return [judged[method.name].metrics.get(metric, Estimate(math.nan)) for method in among]

    free = free_calibrators(profile)
    harmful = _harmful_methods(methods, judged, free)
    methods = [method for method in methods if method.name not in harmful]
    if profile.selective:
        below_baseline = measurably_higher(estimates(profile.quality, methods), resampling)[0].tolist()
        methods = [method for method, barred in zip(methods, below_baseline, strict=True) if not barred]
    by_cost = sorted(methods, key=lambda method: (_cost(method), _preference(method, free), method.name.count("+")))
    losses = estimates(profile.ranked_by, by_cost)
    worse = measurably_higher(losses, resampling)
    places = {method.name: index for index, method in enumerate(by_cost)}
    # A stage that is measurably worse than none is out, even where it cannot be told from a noisy best.
    eligible = [index for name, index in places.items() if not worse[index, places.get(name.partition("+")[0], index)]]

    def choose(among: list[int]) -> Choice:
        best = min(among, key=lambda index: losses[index].value if losses[index].defined else math.inf)
        tied, cheapest = [index for index in among if not worse[index, best]], among[0]
        # A method can tie with the best merely by being noisy, so a dearer one must also beat the cheapest.
        chosen = next(
            each for each in tied if _cost(by_cost[each]) == _cost(by_cost[cheapest]) or worse[cheapest, each]
        )
        # A free calibrator need only keep up with the same method without it, wherever the line to the best falls.
        calibrated = [places.get(f"{by_cost[chosen].name}+{name}") for name in free]
        chosen = next((index for index in among if index in calibrated), chosen)
        tied = sorted({*tied, chosen})
        return Choice(by_cost[chosen].name, by_cost[best].name, tuple(by_cost[index].name for index in tied))

    single = [index for index in eligible if by_cost[index].passes == 1]
    one_pass = choose(single) if single else None
    # A method that one pass measurably beats is out, even where the best of all is too noisy to be told from it.
    beaten = {index for index in single if one_pass and by_cost[index].name not in one_pass.tied}
    any_cost = choose([index for index in eligible if index not in beaten])
    if one_pass and any_cost.method in one_pass.tied:  # one pass is enough to keep up with the best of all
        first, other = (by_cost[places[choice.method]] for choice in (one_pass, any_cost))
        method = first.name if _cost(first) == _cost(other) else other.name
        one_pass = replace(one_pass, method=method)
        any_cost = replace(any_cost, method=method, tied=tuple(dict.fromkeys((method, *any_cost.tied))))
    advised = losses[places[any_cost.method]].value
    passed_over = (
        PassedOver(
            name, *loss, tempting=judged[name].metrics.get(profile.ranked_by, Estimate(math.nan)).value < advised
        )
        for name, loss in harmful.items()
    )
    return Advice(one_pass, any_cost, basis, tuple(passed_over))


def _harmful_methods(
    methods: Sequence[MethodInfo], judged: Mapping[str, Evaluation], free: Sequence[str]
) -> dict[str, ClassLoss]:
    """Those that do measurably worse on some class than the first method whose answers are a network's own."""
    baseline = next((method for method in methods if _calibrator(method) in ("", *free)), methods[0])
    losses = {method.name: worst_class_loss(judged[baseline.name], judged[method.name]) for method in methods}
    return {name: loss for name, loss in losses.items() if loss is not None}


def _calibrator(method: MethodInfo) -> str:
    return MethodSpec.parse(method.name).calibrator if "+" in method.name else ""


def _preference(method: MethodInfo, free: Sequence[str]) -> int:
    """Among tied methods: the free calibrators in their order, then none, then those that can change answers."""
    order, calibrator = (*free, ""), _calibrator(method)
    return order.index(calibrator) if calibrator in order else len(order)


def _cost(method: MethodInfo) -> tuple[int, int, int]:
    return method.networks, method.passes, method.trainings
