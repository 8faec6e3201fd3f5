"""Find out whether a vision model's confidence can be trusted, and which remedy is worth its cost."""
