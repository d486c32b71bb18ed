"""A multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from pyrobnn.errors import SettingError
from pyrobnn.models.nets.activations import activation_layer
from pyrobnn.settings import check_count


class MLP(nn.Module):
    """Dense layers `hidden.0`, `hidden.1`, ... and `output`: (N, in_features) -> (N, out_features).

    Inputs with more axes, such as images, are flattened after the first.

    Args:
        in_features: Numbers in one input row.
        out_features: Targets or classes.
        hidden: The width of each hidden layer. `()` gives a linear model.
        activation: "relu", "tanh", "gelu" or "silu".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (50,),
        activation: str = "relu",
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        if not isinstance(hidden, list | tuple):
            raise SettingError(f"hidden must list the widths, such as [50, 50], not {hidden!r}.")
        for width in hidden:
            check_count("Each width in hidden", width)
        widths = [int(width) for width in (in_features, *hidden)]
        self._arguments = {
            "in_features": widths[0],
            "out_features": int(out_features),
            "hidden": widths[1:],
            "activation": activation,
        }
        self.hidden = nn.ModuleList(nn.Linear(m, n) for m, n in pairwise(widths))
        self.activation = activation_layer(activation)
        self.output = nn.Linear(widths[-1], out_features)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            x = x.flatten(1)
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.output(x)

    def declaration(self) -> dict[str, Any]:
        """Return the class name and arguments that rebuild this architecture."""
        return {"type": type(self).__name__, **self._arguments}
