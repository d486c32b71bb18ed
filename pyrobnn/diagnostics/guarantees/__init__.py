"""Guarantees: PAC-Bayes certificates, generalisation bounds and conformal sets."""
