"""The parts of the Laplace approximation: its structure, its expansion and its tuning."""
