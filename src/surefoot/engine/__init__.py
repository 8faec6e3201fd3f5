"""Settings -> cached jobs -> findings and the recommendation."""
