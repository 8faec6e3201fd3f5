from surefoot.predictors.training import TrainingOptions as TrainingOptions  # noqa: F401, PLC0414, I001  MOVED
