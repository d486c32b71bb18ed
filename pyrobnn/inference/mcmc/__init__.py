"""Markov chain Monte Carlo: SGHMC, PX-SGHMC and NUTS."""
