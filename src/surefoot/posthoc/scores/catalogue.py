"""The scores by name."""

from surefoot.posthoc.scores.gate import Gate
from surefoot.posthoc.scores.head import Fdbd, Vim
from surefoot.posthoc.scores.knn import Knn
from surefoot.posthoc.scores.logits import Energy, MaxLogit, PNorm
from surefoot.posthoc.scores.mahalanobis import Mahalanobis
from surefoot.posthoc.scores.probabilities import Entropy, Gen, MaxSoftmax, MutualInformation
from surefoot.posthoc.scores.score import Score

_ALL: tuple[type[Score], ...] = (
    MaxSoftmax,
    Entropy,
    MutualInformation,
    MaxLogit,
    Energy,
    Gen,
    PNorm,
    Knn,
    Mahalanobis,
    Vim,
    Fdbd,
    Gate,
)
SCORES = {score.name: score for score in _ALL}
