"""Builds the predictors of each method, from a model or from saved outputs."""
