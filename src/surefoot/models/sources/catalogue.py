from surefoot.models.registry import find_source as find_source
