"""A network's Jacobians, row by row and as products."""
