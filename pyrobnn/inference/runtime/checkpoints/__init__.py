"""Checkpoints: a fit runs again from its start, and each long loop skips to its saved state."""
