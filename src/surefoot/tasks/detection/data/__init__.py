"""Files and Datasets to images with their true objects: one module a format."""
