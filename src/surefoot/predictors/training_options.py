from surefoot.predictors.training import TrainingOptions as TrainingOptions
