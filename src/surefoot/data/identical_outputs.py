from surefoot.data.copies import with_copies_marked as with_copies_marked  # noqa: F401, PLC0414, I001  MOVED
