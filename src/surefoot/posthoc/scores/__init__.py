"""Ways to order answers other than by their confidence. Higher is always more certain."""
