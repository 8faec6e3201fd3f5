"""The accumulators that only segmentation has, and the sampling of the pixels on which a guard is judged."""
