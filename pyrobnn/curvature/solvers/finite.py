"""The check that a curvature stayed finite."""

from torch import Tensor

from pyrobnn.errors import DivergenceError


def finite(tensor: Tensor, block: str = "") -> Tensor:
    """Return `tensor`, or raise if it holds NaN or infinity. `block` says whose it is."""
    if not tensor.sum().isfinite():
        raise DivergenceError(
            f"The curvature{f' of {block!r}' if block else ''} is not finite. Check the weights "
            f"and inputs for NaN or huge values."
        )
    return tensor
