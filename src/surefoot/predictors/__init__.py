"""How a network is trained and run: the base methods, dropout, heads, and the training loop."""
