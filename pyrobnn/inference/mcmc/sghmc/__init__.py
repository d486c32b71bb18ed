"""Stochastic-gradient Hamiltonian Monte Carlo, plain and parameter-expanded."""
