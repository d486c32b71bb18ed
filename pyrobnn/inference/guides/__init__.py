"""Guides that work under plain `pyro.infer.SVI` and `Predictive`."""
