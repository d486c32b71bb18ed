"""Stochastic weight averaging with a Gaussian over the iterates."""
