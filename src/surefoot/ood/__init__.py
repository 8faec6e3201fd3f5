"""Scores tell familiar inputs from unknown ones, and right answers from wrong. Higher is always more familiar.

Each has `fit` and `score_samples`, which `Score` documents.
"""

from surefoot.ood.gate import Gate
from surefoot.ood.head import FDBD, ViM
from surefoot.ood.knn import KNN
from surefoot.ood.logits import Energy, MaxLogit, PNorm
from surefoot.ood.mahalanobis import Mahalanobis
from surefoot.ood.probabilities import GEN, Entropy, MaxSoftmax, MutualInformation
from surefoot.ood.score import Score
from surefoot.ood.second_opinion import SecondOpinion

__all__ = [
    "FDBD",
    "GEN",
    "KNN",
    "Energy",
    "Entropy",
    "Gate",
    "Mahalanobis",
    "MaxLogit",
    "MaxSoftmax",
    "MutualInformation",
    "PNorm",
    "Score",
    "SecondOpinion",
    "ViM",
]
