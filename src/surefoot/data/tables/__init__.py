"""Named columns from CSV, Parquet and NumPy files."""
