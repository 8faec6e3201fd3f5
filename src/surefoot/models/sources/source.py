from surefoot.models.loaded import LoadedModel as Source  # noqa: F401  MOVED
