"""A network's inputs: tensors from any container, and the labels that order them."""
