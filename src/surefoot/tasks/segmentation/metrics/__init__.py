"""The tallies that only pixels have, and the pixels that a guard is judged by."""
