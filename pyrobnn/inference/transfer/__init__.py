"""Fitting one task after another."""
