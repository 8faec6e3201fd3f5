"""The deployable model: predict, save, load, export."""
