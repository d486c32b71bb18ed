"""The choice of a method when `fit` is given none."""
