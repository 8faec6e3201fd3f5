"""Where a model can come from: one file a source, and their table in `catalogue`."""
