from surefoot.engine.building.resources import RunResources as NetworkSupply  # noqa: F401, PLC0414, I001  MOVED
