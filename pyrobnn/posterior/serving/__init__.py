"""A posterior as a plain module, which `torch.export` can trace."""
