"""A classifier's saved outputs and their labels, from the columns of a table."""
