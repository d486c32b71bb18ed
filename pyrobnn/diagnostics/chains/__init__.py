"""Diagnostics of draws, through ArviZ."""
