"""A recurrent forecaster."""

import torch
from torch import Tensor, nn

from pyrobnn.errors import DataError
from pyrobnn.models.nets.base import BuiltIn


class LSTMForecaster(BuiltIn):
    """A stock `nn.LSTM`, named `lstm`, and a dense `output` on its last hidden state.

    It maps (N, steps, step_features), oldest step first, to (N, out_features). The steps may
    also lie end to end, as (N, steps * step_features). The forget gates' biases start at 1.

    Args:
        step_features: Numbers at one time step.
        out_features: Targets or classes.
        width: The size of the hidden state.
        depth: Stacked LSTM layers.
    """

    def __init__(
        self, step_features: int, out_features: int = 1, *, width: int = 64, depth: int = 1
    ) -> None:
        sizes = {
            "step_features": step_features,
            "out_features": out_features,
            "width": width,
            "depth": depth,
        }
        super().__init__(sizes)
        self.lstm = nn.LSTM(int(step_features), int(width), int(depth), batch_first=True)
        self.output = nn.Linear(width, out_features)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Open the forget gates, which come second of the four, and zero the other biases."""
        for name, bias in self.lstm.named_parameters():
            if name.startswith("bias"):
                bias.zero_().chunk(4)[1].fill_(name.startswith("bias_ih"))

    def forward(self, x: Tensor) -> Tensor:
        features = self.lstm.input_size
        if x.ndim == 2 and x.shape[1] % features == 0:
            x = x.unflatten(1, (-1, features))
        if x.shape[2:] != (features,):
            raise DataError(
                f"LSTMForecaster takes (rows, steps, {features}) or (rows, steps * {features}), "
                f"but a row of x has the shape {tuple(x.shape[1:])}."
            )
        return self.output(self.lstm(x)[0][:, -1])
