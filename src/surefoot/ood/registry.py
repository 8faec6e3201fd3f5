"""The scores by name. Each is at once a suffix of every method, and can be stored in a guard."""

from collections.abc import Callable

from surefoot.core.registry import Registry
from surefoot.ood.gate import Gate
from surefoot.ood.head import FDBD, ViM
from surefoot.ood.knn import KNN
from surefoot.ood.logits import Energy, MaxLogit, PNorm
from surefoot.ood.mahalanobis import Mahalanobis
from surefoot.ood.probabilities import GEN, Entropy, MaxSoftmax, MutualInformation
from surefoot.ood.score import Score
from surefoot.ood.second_opinion import SecondOpinion

_BUILT_IN: tuple[type[Score], ...] = (
    MaxSoftmax,
    Entropy,
    MutualInformation,
    MaxLogit,
    Energy,
    GEN,
    PNorm,
    KNN,
    Mahalanobis,
    ViM,
    FDBD,
    Gate,
    SecondOpinion,
)
SCORES = Registry[Callable[..., Score]]("score", {kind.name: kind for kind in _BUILT_IN})
