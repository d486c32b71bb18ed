"""Kernels that work under plain `pyro.infer.MCMC`."""
