"""Reading images or volumes with their masks, from files and from Datasets."""
