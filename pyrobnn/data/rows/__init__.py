"""Labelled rows of a known number, read in batches."""
