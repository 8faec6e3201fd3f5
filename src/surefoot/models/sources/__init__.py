"""Where a model can come from. Each file defines a `ModelSource`, and `models.registry` lists them."""
