"""What a run comes to, as numbers and decisions. The verdict puts these in words, and verdict.json stores them."""
