"""The matching of boxes to objects, and the accumulators that only detection has."""
