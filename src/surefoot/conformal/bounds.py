"""Upper confidence bounds on a share of wrong answers, which hold for any sample size and any distribution."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

RISK = 0.05  # the chance that a bound is wrong
# The betting bound divides its wealth among these stakes, since the best one is not known beforehand.
_STAKES, _STAKE_WEIGHTS = np.array([0.99, 1 / 2, 1 / 4, 1 / 8]), np.array([1 / 2, 1 / 4, 1 / 8, 1 / 8])


def binomial_bound(wrong: ArrayLike, total: ArrayLike, risk: float = RISK) -> Array:
    """Return Clopper and Pearson's (1934) upper bound on wrong / total, from counts of independent answers."""
    from scipy.special import betaincinv

    right = np.subtract(total, wrong)
    return np.where(right > 0, betaincinv(np.add(wrong, 1), np.maximum(right, 1e-9), 1 - risk), 1.0)


def betting_bound(wrong: Array, total: Array, risk: float = RISK) -> Array:
    """Bound E[wrong] / E[total], from (groups, ...) shares with 0 <= wrong <= total <= 1. Only groups are independent.

    A gambler bets, group by group, that the ratio is under some level (Waudby-Smith and Ramdas 2024). Were it not,
    the game would be at best fair, and by Markov's inequality the wealth would reach 1 / risk with at most that chance.
    """
    low, high = np.zeros(wrong.shape[1:]), np.ones(wrong.shape[1:])
    for _ in range(20):
        level = (low + high) / 2
        gains = ((level * total - wrong) / (1 - level))[..., None]
        wealth = np.logaddexp.reduce(np.log1p(gains * _STAKES).sum(0) + np.log(_STAKE_WEIGHTS), axis=-1)
        won = wealth >= -math.log(risk)
        low, high = np.where(won, low, level), np.where(won, level, high)
    return high


def upper_bound(wrong: Array, total: Array, single: bool, risk: float = RISK) -> Array:
    """Bound the share that is wrong. `single` says that every group is one answer, so the binomial bound applies."""
    return binomial_bound(wrong.sum(0), total.sum(0), risk) if single else betting_bound(wrong, total, risk)


def fewest_flawless(level: float, single: bool, risk: float = RISK) -> int:
    """Return how many groups must be answered without any error to bring the bound down to this level."""
    if single:
        return math.ceil(math.log(risk) / math.log1p(-level))
    return math.ceil(-math.log(risk * _STAKE_WEIGHTS[0]) / math.log1p(_STAKES[0] * level / (1 - level)))


def most_errors(count: Array, level: float, single: bool, risk: Array, size: float = 1) -> Array:
    """Return how many of so many groups may hold errors while the bound stays within the level. It may be negative.

    Args:
        count: The number of groups that are answered.
        level: The most that the bound may be.
        single: Whether every group is one answer.
        risk: The chance that the bound is wrong.
        size: If the groups are not single, the share of a group's answers that are wrong where any are.
    """
    from scipy.special import bdtrik

    if single:
        return np.where(
            count * math.log1p(-level) <= np.log(risk), np.floor(bdtrik(risk, count.clip(min=1), level)), -1
        )
    gain, loss = (np.log1p(_STAKES * (level - wrong) / (1 - level)) for wrong in (0, size))
    return np.floor((count[:, None] * gain + np.log(risk[:, None] * _STAKE_WEIGHTS)) / (gain - loss)).max(1)
