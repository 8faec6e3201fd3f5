"""The tables of a study file that belong to methods."""

from pydantic import Field

from surefoot.core.options import Options
from surefoot.predictors.heads.confidence import ConfidenceOptions
from surefoot.predictors.heads.evidential import EvidentialOptions
from surefoot.predictors.options import DropoutOptions
from surefoot.predictors.training_options import TrainingOptions


class MethodTables(Options):
    """The base of a run's settings. It has a field for each table of options that a method declares."""

    training: TrainingOptions = Field(default_factory=TrainingOptions)
    dropout: DropoutOptions = Field(default_factory=DropoutOptions)
    evidential: EvidentialOptions = Field(default_factory=EvidentialOptions)
    learned_confidence: ConfidenceOptions = Field(default_factory=ConfidenceOptions)
