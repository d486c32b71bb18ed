"""A multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from pyrobnn.models.nets.activations import activation_layer
from pyrobnn.models.nets.base import BuiltIn
from pyrobnn.settings import Count, check


class MLP(BuiltIn):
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
        check("hidden", hidden, Sequence[Count])
        sizes = {"in_features": in_features, "out_features": out_features}
        super().__init__(sizes, hidden=[int(width) for width in hidden], activation=activation)
        widths = [int(width) for width in (in_features, *hidden)]
        self.hidden = nn.ModuleList(nn.Linear(m, n) for m, n in pairwise(widths))
        self.activation = activation_layer(activation)
        self.output = nn.Linear(widths[-1], out_features)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            x = x.flatten(1)
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.output(x)
