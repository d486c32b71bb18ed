"""Training by an optimiser: MAP, which other methods also start from."""
