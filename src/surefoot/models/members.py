from surefoot.models.weights import check_distinct as check_distinct  # noqa: F401, PLC0414, I001  MOVED
