"""The forms in which a curvature is kept: full, Kronecker, diagonal and low-rank."""
