from surefoot.tasks.segmentation.data.masks import without_one_hot as without_one_hot  # noqa: F401, PLC0414, I001  MOVED
