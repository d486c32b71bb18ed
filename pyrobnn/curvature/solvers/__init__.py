"""The top eigenpairs of a curvature that is never formed."""
