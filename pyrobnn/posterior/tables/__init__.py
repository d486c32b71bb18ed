"""Predictions from raw table rows, averaged over what the rows leave unknown."""
