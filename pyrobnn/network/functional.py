"""A private copy of a module, called with any weights."""

import copy
import threading
import warnings
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs, call_with, num_rows, take, wants_graph
from pyrobnn.errors import IncompatibleError
from pyrobnn.network import scaling, spectral
from pyrobnn.network.base import HALF, Watch, adapter_names, base_of, cast_inputs
from pyrobnn.network.copying import COMPILED, attributes_of, compiled_names, private_copy, replica
from pyrobnn.network.factored import through_factors
from pyrobnn.network.general import differentiating, ordinary, run_apart
from pyrobnn.network.replica import Replica
from pyrobnn.network.switches import LOCK, unfused


@dataclass
class Findings:
    """What trials have shown about an architecture. Copies at other weights share it.

    Attributes:
        general: Whether the network needs the general path of `pyrobnn.network.general`.
        vectorizes: Whether `vmap` over weights is still believed to work.
        passed: The trials that need not be run again.
        heads: The layers whose weights and biases scale the output, once they are known.
        keys: The user's own names for entries of the state dict, where they differ.
    """

    general: bool = False
    vectorizes: bool = True
    passed: dict[Any, Any] = field(default_factory=dict)
    heads: tuple[str, ...] | None = None
    keys: dict[str, str] = field(default_factory=dict)


class Network:
    """The function (weights, x) -> output of a module, which is copied and put in eval mode.

    On the direct path, weights are swapped into the layers' tables for the length of the call. That
    is what `torch.func.functional_call` does, less its search of the module tree, which costs as
    much as a small network's forward pass. Each thread has layers of its own over the same tensors.
    A network that needs its weights for longer, or gradients within the call, takes the general
    path; `pyrobnn.network.derivatives` finds out which.

    A matrix may be given as its factors, under `factor_names`. Plain linear and embedding layers
    then compute through them, and the product is formed only for other code that reads it.

    Args:
        net: The user's module.
        exact_norms: Whether `spectral_norm` and `max_norm` are computed afresh at each call.

    Attributes:
        base: The weights that are shared with the user's module: see `pyrobnn.network.base`.
        has_adapters: Whether it is a peft model.
        like: An empty tensor on the first parameter's device. Its dtype is that of the first float
            parameter not in half precision, or else float32.
        precision: The rounding error of the coarsest parameters.
    """

    def __init__(self, net: nn.Module, *, exact_norms: bool = True) -> None:
        _check_module(net)
        base = {name.replace(f"{COMPILED}.", ""): w for name, w in base_of(net).items()}
        self.base, self.has_adapters = Watch(base), bool(adapter_names(net))
        with torch.inference_mode(False):
            # Layers that cache something in eval mode drop it when they are set to train.
            template = private_copy(net, base.values()).train().eval().requires_grad_(False)
        template.zero_grad()
        if any(weight.dtype in HALF for weight in template.parameters()):
            cast_inputs(template)
        for layer in template.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False
        self.exact_norms = exact_norms
        if exact_norms:
            spectral.make_exact(template)
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in template.modules())
        attends = any(isinstance(layer, nn.MultiheadAttention) for layer in template.modules())
        self._fused = self.recurrent or attends
        self.findings = Findings(vectorizes=not self.recurrent, keys=compiled_names(net))
        self._adopt(template)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_local", "_spare")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(self.template)

    @property
    def module(self) -> nn.Module:
        """This thread's layers. Parameters that a call leaves out keep their values there."""
        return self._layers.module

    @property
    def weights(self) -> dict[str, Tensor]:
        """The copy's own parameters, a tied one under its first name only."""
        return {name: parameter.detach() for name, parameter in self.template.named_parameters()}

    @property
    def dtype(self) -> torch.dtype:
        """That of random weights, inputs and outputs."""
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return self.like.device

    @property
    def is_coarse(self) -> bool:
        """Whether some layers compute in half precision."""
        return self.precision > 1e-4

    def __call__(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        """Return the output, of shape (rows, ...), with `weights` in place of the copy's own."""
        layers = self._layers
        if not self.findings.general:
            return self._run(layers, weights, x)
        weights = layers.take_factors(weights, keep=False)[0]
        tracked = torch.is_grad_enabled() and any(w.requires_grad for w in weights.values())
        if tracked or wants_graph(x):
            return run_apart(self._run_apart, weights, x)
        with differentiating(x) as leaves:
            output = self._run(layers, {n: ordinary(w) for n, w in weights.items()}, leaves)
        return output.detach()

    def map(self, weights: Mapping[str, Tensor], x: Inputs, *, split_x: bool = False) -> Tensor:
        """Return the outputs (sets, rows, ...) of weights stacked along a first axis.

        With `split_x`, the inputs carry that axis too, a batch for each set. The sets go
        through `vmap` where the network allows it, and through a loop where it does not.
        """
        if self.findings.vectorizes and not self.findings.general:
            try:
                with LOCK, warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    return torch.vmap(self, in_dims=(0, 0 if split_x else None))(weights, x)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, UserWarning, ValueError, TypeError):
                self.findings.vectorizes = False
        sets = zip(*(weight.unbind() for weight in weights.values()), strict=True)
        return torch.stack(
            [
                self(dict(zip(weights, one, strict=True)), take(x, index) if split_x else x)
                for index, one in enumerate(sets)
            ]
        )

    def holding(self, tensors: Mapping[str, Tensor], device: torch.device | None = None) -> Self:
        """Return a network with these parameters and buffers, and perhaps on another device.

        Parameters that stay as they are, frozen ones above all, are shared and not copied. Buffers
        are copied, since training changes them in place. Whatever else a call has left in the
        layers, such as cached activations, stays behind.
        """
        replaced: dict[int, Tensor] = {}
        trained = dict(self.module.named_buffers())
        with torch.inference_mode(False), torch.no_grad():
            for name, current in self.template.named_parameters():
                new = (
                    tensors.get(name, current).detach().to(device or current.device, current.dtype)
                )
                same = new.device == current.device and (
                    new.is_set_to(current) or new.equal(current)
                )
                if not same:
                    fresh = torch.empty_like(current, device=new.device).copy_(new)
                    replaced[id(current)] = nn.Parameter(fresh, requires_grad=False)
            for name, old in self.template.named_buffers():
                new = tensors.get(name, trained.get(name, old))
                new = new if new.shape == old.shape else old  # a cache that has grown
                replaced[id(old)] = new.detach().to(device or old.device, old.dtype, copy=True)
            for tensor in attributes_of(self.template).values() if device else ():
                replaced.setdefault(id(tensor), tensor.to(device))
            network = copy.copy(self)
            network._adopt(replica(self.template, replaced))
        return network

    def in_full_precision(self, names: Collection[str]) -> Self:
        """Return a network in which those of these parameters that were half are of `dtype`."""
        coarse = [w for n, w in self.template.named_parameters() if n in names and w.dtype in HALF]
        if not coarse:
            return self
        with torch.inference_mode(False):
            fine = {id(w): nn.Parameter(w.to(self.dtype), requires_grad=False) for w in coarse}
            for layer in self.template.modules():  # a norm's statistics go with its weights
                if any(id(weight) in fine for weight in layer.parameters(recurse=False)):
                    own = (b for b in layer.buffers(recurse=False) if b.dtype in HALF)
                    fine |= {id(buffer): buffer.to(self.dtype) for buffer in own}  # type: ignore[misc]
            network = copy.copy(self)
            network._adopt(replica(self.template, fine))
        return network

    def scaled(self, buffers: Mapping[str, Tensor]) -> Self:
        """Return a network with these buffers of `pyrobnn.network.scaling`, and no others."""
        network = self.holding({})
        scaling.install(network.template, buffers)
        network._adopt(network.template)
        return network

    def state_dict(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the module's state with `weights` in it, under every tied name.

        The parameters that `weights` leaves out are shared with the network; the rest are copies.
        """
        module = self.module
        names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}

        def entry(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            value = weights.get(names.get(id(tensor), ""), tensor)
            shared = value is tensor and isinstance(tensor, nn.Parameter)
            return value.detach() if shared else value.detach().clone()

        return {key: entry(tensor) for key, tensor in module.state_dict(keep_vars=True).items()}

    def own_state(self) -> dict[str, Tensor]:
        """Return the state dict, less what is left of the base."""
        base = {w.data_ptr() for n, w in self.weights.items() if self.is_base(n, w)}
        state = self.state_dict({}).items()
        return {
            n: t for n, t in state if not (base and torch.is_tensor(t) and t.data_ptr() in base)
        }

    def is_base(self, name: str, weight: Tensor) -> bool:
        """Tell whether a parameter belongs to the base, and has not been put in full precision."""
        return name in self.base.names and (self.has_adapters or weight.dtype in HALF)

    def _adopt(self, template: nn.Module) -> None:
        self.template = template  # never run, so that any thread may copy it
        floats = [weight for weight in template.parameters() if weight.is_floating_point()]
        dtype = next((w.dtype for w in floats if w.dtype not in HALF), torch.float32)
        self.like = torch.empty(0, dtype=dtype, device=floats[0].device)
        self.precision = max(torch.finfo(one).eps for one in {weight.dtype for weight in floats})
        self._local = threading.local()
        self._spare: list[Replica] = []

    @property
    def _layers(self) -> Replica:
        try:
            return self._local.layers
        except AttributeError:
            self._local.layers = Replica(self.template)
            return self._local.layers

    def _run(self, layers: Replica, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        factors: list[tuple[nn.Module, Tensor, Tensor]] = []
        if not weights.keys() <= layers.slots.keys():
            weights, factors = layers.take_factors(weights, keep=True)
        replaced = layers.put(weights)
        try:
            return self._forward(layers.module, x, factors)
        finally:
            layers.put_back(replaced)

    def _run_apart(self, weights: dict[str, Tensor], x: Inputs, owner: Any) -> Tensor:
        """Run spare layers, which keep the weights until `owner` is gone."""
        try:
            layers = self._spare.pop()
        except IndexError:
            layers = Replica(self.template)
        for spare, source in zip(layers.module.modules(), self.module.modules(), strict=True):
            spare.training = source.training
        replaced, spares = layers.put(weights), self._spare
        weakref.finalize(owner, lambda: (layers.put_back(replaced), spares.append(layers)))  # type: ignore[func-returns-value]
        return self._forward(layers.module, x, [])

    def _forward(
        self, module: nn.Module, x: Inputs, factors: list[tuple[nn.Module, Tensor, Tensor]]
    ) -> Tensor:
        if self._fused or factors:
            with unfused(self.recurrent), through_factors(factors):
                return run_module(module, x)
        return run_module(module, x)


def run_module(module: nn.Module, x: Inputs) -> Tensor:
    """Return the output that the likelihood reads, (rows, ...), of a `Network`'s layers."""
    x, offset = scaling.without_exposure(module, x)
    output = call_with(module, x)
    output = output if isinstance(output, Tensor) else _main_output(output)
    if output.dtype in HALF:
        output = output.float()
    if num_rows(x) == 1 and output.shape[:1] != (1,):  # the network squeezed its one row away
        output = output.unsqueeze(0)
    if isinstance(offset, Tensor):
        output = output + offset.reshape(-1, *[1] * (output.ndim - 1))
    return scaling.standard_output(module, output)


def _check_module(net: nn.Module) -> None:
    if not isinstance(net, nn.Module):
        raise IncompatibleError(f"The network must be a torch.nn.Module, not {net!r}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in net.modules()):
        raise IncompatibleError("A scripted or traced module hides its weights; pass the original.")
    if any(isinstance(p, nn.UninitializedParameter) for p in net.parameters()):
        raise IncompatibleError("The network has lazy layers; call it once to size them.")
    for name, parameter in net.named_parameters():
        if parameter.is_complex():
            raise IncompatibleError(
                f"The parameter {name!r} is complex, but priors are over real numbers. Store it as "
                f"torch.view_as_real(weight), and call torch.view_as_complex in forward."
            )
        if parameter.layout != torch.strided:
            raise IncompatibleError(
                f"The parameter {name!r} is sparse. Make it a buffer if it is fixed; otherwise "
                f"keep its values as a dense parameter, and build the matrix in forward."
            )
    if not any(parameter.is_floating_point() for parameter in net.parameters()):
        raise IncompatibleError(
            f"{type(net).__name__} has no parameters to infer. Layers in a plain list or dict do "
            f"not count; use nn.ModuleList or nn.ModuleDict."
        )


def _main_output(output: Any) -> Tensor:
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if logits is None and isinstance(output, tuple | list) and output:
        logits = output[0]
    if isinstance(logits, Tensor):
        return logits
    raise IncompatibleError(
        f"The network returned a {type(output).__name__}. It must return one tensor, a tuple "
        f"that starts with it, or an object with `logits`; wrap it in a module that picks the "
        f"output to model."
    )
