"""The base methods. Each file declares its own in `METHODS`, and is listed in `surefoot.predictors.registry`."""
