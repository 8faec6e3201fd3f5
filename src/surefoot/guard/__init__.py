"""The deployable model, which accepts the answers that it is sure of and refers the rest to a person."""
