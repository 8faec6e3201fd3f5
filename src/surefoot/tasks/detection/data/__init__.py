"""Reading images with their true objects, from files and from Datasets. Each format has a module."""
