"""Data: batches of a known total size, tables, named sets and shifts."""
