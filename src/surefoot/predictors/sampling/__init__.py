"""Many dropout passes for little more than the price of one. `sampler` is the way in."""
