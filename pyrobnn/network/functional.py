"""A private copy of a module, called with any weights."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyrobnn.data.inputs import Inputs, map_inputs, num_rows, take
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.network.factored import factor_names, takes_factors, through_factors


class Network:
    """The function (weights, x) -> output of a module, which is copied and put in eval mode.

    Weights are swapped straight into the modules' parameter tables. That is what
    `torch.func.functional_call` does, less its per-call search of the module tree, which costs
    as much as a small network's forward pass. Each distinct (module, parameter) slot is listed
    once, so tied weights and reused layers work. The copy's own parameters need no gradient.

    A matrix may be given as its factors, under `factor_names`. Plain linear and embedding layers
    then compute through them, and the product is formed only for other code that reads it.

    Attributes:
        module: The copy. Parameters that a call leaves out keep its values.
    """

    def __init__(self, net: nn.Module) -> None:
        if not isinstance(net, nn.Module):
            raise IncompatibleError(f"The network must be a torch.nn.Module, not {net!r}.")
        if any(isinstance(module, torch.jit.ScriptModule) for module in net.modules()):
            raise IncompatibleError(
                "A scripted or traced module hides its weights; pass the original."
            )
        if any(isinstance(p, nn.UninitializedParameter) for p in net.parameters()):
            raise IncompatibleError("The network has lazy layers; call it once to size them.")
        self.module = _copy(net).eval().requires_grad_(False)
        self.module.zero_grad()
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        if not names:
            raise IncompatibleError(f"{type(net).__name__} has no parameters to infer.")
        self._slots: dict[str, list[tuple[nn.Module, str]]] = {}
        for module in self.module.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    self._slots.setdefault(names[id(parameter)], []).append((module, key))
        self._factor_names = {name: factor_names(name) for name in self._slots}
        self._recurrent = [m for m in self.module.modules() if isinstance(m, nn.RNNBase)]
        self._vectorizes = not self._recurrent
        fused = (nn.RNNBase, nn.MultiheadAttention)
        self._fused = any(isinstance(module, fused) for module in self.module.modules())

    @property
    def weights(self) -> dict[str, Tensor]:
        """The copy's own parameters, a tied one under its first name only."""
        return {name: parameter.detach() for name, parameter in self.module.named_parameters()}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first parameter."""
        return next(self.module.parameters()).dtype

    @property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return next(self.module.parameters()).device

    def __call__(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        """Return the output, of shape (rows, ...), with `weights` in place of the copy's own."""
        replaced = []
        layers: list[tuple[nn.Module, Tensor, Tensor]] = []
        if not weights.keys() <= self._slots.keys():
            weights, layers = self._take_factors(weights)
        try:
            for name, weight in weights.items():
                for module, key in self._slots[name]:
                    table: dict[str, Any] = module._parameters
                    replaced.append((table, key, table[key]))
                    table[key] = weight
            if self._fused or layers:
                with self._unfused(), through_factors(layers):
                    output = self._forward(x)
            else:
                output = self._forward(x)
        finally:
            for table, key, own in replaced:
                table[key] = own
            for layer in self._recurrent:  # they cache the weights of their last call
                layer._update_flat_weights()
        output = output if isinstance(output, Tensor) else _main_output(output)
        if output.shape[:1] != (1,) and num_rows(x) == 1:  # the network squeezed its one row away
            return output.unsqueeze(0)
        return output

    def map(self, weights: Mapping[str, Tensor], x: Inputs, *, split_x: bool = False) -> Tensor:
        """Return the outputs (sets, rows, ...) of weights stacked along a first axis.

        With `split_x`, the inputs carry that axis too, a batch for each set. The sets go
        through `vmap` where the network allows it, and through a loop where it does not.
        """
        if self._vectorizes:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    outputs = torch.vmap(self, in_dims=(0, 0 if split_x else None))(weights, x)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, UserWarning):
                self._vectorizes = False
            else:
                return outputs
        sets = zip(*(weight.unbind() for weight in weights.values()), strict=True)
        return torch.stack(
            [
                self(dict(zip(weights, one, strict=True)), take(x, index) if split_x else x)
                for index, one in enumerate(sets)
            ]
        )

    def state_dict(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a copy of the module's state with `weights` in it, under every tied name."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return {
            key: weights.get(names.get(id(own), ""), own).detach().clone()
            if isinstance(own, Tensor)
            else own
            for key, own in self.module.state_dict(keep_vars=True).items()
        }

    def _take_factors(
        self, given: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], list[tuple[nn.Module, Tensor, Tensor]]]:
        """Split off the layers that can compute through factors, and multiply out the rest."""
        weights, layers = dict(given), []
        for name, (first, second) in self._factor_names.items():
            if first in weights:
                a, b, owners = weights.pop(first), weights.pop(second), self._slots[name]
                if all(takes_factors(*owner) for owner in owners):
                    layers += [(module, a, b) for module, _ in owners]
                else:
                    weights[name] = a @ b.mT
        return weights, layers

    def _forward(self, x: Inputs) -> Any:
        x = map_inputs(torch.clone, x)  # a first layer may work in place, on the caller's data
        if isinstance(x, Tensor):
            return self.module(x)
        return self.module(*x) if isinstance(x, tuple) else self.module(**x)

    @contextmanager
    def _unfused(self) -> Iterator[None]:
        """Turn off two inference-only paths that eval mode would take.

        Fused encoders zero the padded positions, so predictions would not be the function that
        was fitted. cuDNN's recurrent layers have no backward pass in eval mode.
        """
        fast, cudnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cudnn.enabled = cudnn and not self._recurrent
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)
            torch.backends.cudnn.enabled = cudnn


def check_device(device: torch.device | str | None) -> None:
    """Raise unless `device` is `None` or one that tensors can be put on here."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise SettingError(f"The device {device!r} cannot be used here: {reason}") from None


@contextmanager
def plain_attention() -> Iterator[None]:
    """Turn off fused attention, which has no forward mode, double backward or `vmap` rule."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def _copy(net: nn.Module) -> nn.Module:
    # Hook-based weight_norm and spectral_norm cache a computed weight, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in net.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(net, computed)


def _main_output(output: Any) -> Tensor:
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if isinstance(logits, Tensor):
        return logits
    raise IncompatibleError(
        f"The network returned a {type(output).__name__}. It must return one tensor, or an "
        f"object with `logits`; wrap it in a module that picks the output to model."
    )
