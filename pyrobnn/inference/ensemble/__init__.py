"""Ensembles of any method."""
