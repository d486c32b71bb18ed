"""Predictive distributions, and how a network's outputs become them."""
