"""How a Laplace posterior's scores depend on its settings."""
