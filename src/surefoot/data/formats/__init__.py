"""One module for each format of images with class labels. `data/sources.py` registers them."""
