from surefoot.engine.building.builder import ModelBuilder as NetworkBuilder  # noqa: F401, PLC0414, I001  MOVED
