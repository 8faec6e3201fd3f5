"""Which methods a run compares, and the networks or saved outputs behind each."""
