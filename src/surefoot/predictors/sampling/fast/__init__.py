"""The sampler's fast paths. It checks each against the plain network before use, and works without any of them."""
