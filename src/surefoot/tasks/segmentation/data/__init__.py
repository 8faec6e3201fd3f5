"""Files and Datasets to images or volumes with their masks."""
