"""One file for each way in which a set of images is stored. `sources.FORMATS` lists them."""
