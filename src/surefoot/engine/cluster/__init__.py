"""Running jobs on Dask: the client's side, the worker's, and what travels between them."""
