"""The parts of Laplace diffusion: the space that a walk sees, its plan and its steps."""
