"""Variational learning at about the cost of Adam (Shen et al., 2024)."""
