"""Ultralytics checkpoints. The library is AGPL, so it is imported only to build a network that the user names."""
