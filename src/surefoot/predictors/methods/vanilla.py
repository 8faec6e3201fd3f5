"""The network as it is, and the deep ensemble (Lakshminarayanan et al. 2017)."""

from surefoot.predictors.method import BaseMethod


class Vanilla(BaseMethod):
    name = "vanilla"
    description = "the network as it is"
    needs = ()


class DeepEnsemble(BaseMethod):
    name = "ensemble"
    description = "the mean of several networks"
    needs = ("several networks",)
    ensemble = True


METHODS = Vanilla(), DeepEnsemble()
