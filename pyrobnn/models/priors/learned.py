"""What priors that come from an earlier fit have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.rows.provenance import Exposure
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.deterministic import Frozen
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.sites import Site, normal_site
from pyrobnn.network import Block


@dataclass(frozen=True, eq=False)
class Source:
    """The fit that a prior comes from.

    Attributes:
        seen: All that it depends on.
        buffers: Its network's buffers, which its weights were fitted under.
        labels: The names of its columns, whose order its weights follow.
    """

    seen: tuple[Exposure, ...]
    buffers: Mapping[str, Tensor]
    labels: Labels = field(default_factory=Labels)


@dataclass(frozen=True, eq=False)
class Inherited(Frozen):
    """Weights that were not random in the source, frozen at its values.

    Attributes:
        values: The block's parameters, and the buffers of its layer.
    """

    values: Mapping[str, Tensor] = field(repr=False)
    source: Source = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def resolve(self, block: Block, weights: Mapping[str, Tensor], named: bool) -> Prior:
        return self if has_shapes(self.values, block) else fallback(block, self.values)

    def describe(self, block: Block) -> str:
        return "Frozen(), at the source's values"

    def declaration(self) -> dict[str, Any]:
        """A saved network holds the values itself."""
        return {"type": "Frozen"}


def load_inherited(module: nn.Module, plan: Mapping[Block, Prior]) -> None:
    """Write the values of a plan's `Inherited` blocks into a model's own copy of its network."""
    tensors: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for prior in plan.values():
        if isinstance(prior, Inherited):
            for name in tensors.keys() & prior.values.keys():
                own = tensors[name]  # which may share its memory with the user's network
                if not own.equal(value := prior.values[name].to(own)):
                    own.data = value.expand_as(own).clone()


def white_name(parameter: str) -> str:
    """Return the name of the site that stands for a parameter."""
    return f"{parameter}_white"


def white_sites(block: Block, scale: float, like: Tensor) -> list[Site]:
    """Declare an independent N(0, scale²) site in the shape of each parameter."""
    shapes = block.shapes.items()
    return [normal_site(white_name(name), shape, scale, like, "white") for name, shape in shapes]


def has_shapes(values: Mapping[str, Tensor], block: Block) -> bool:
    """Tell whether `values` holds each of a block's parameters in its shape."""
    return all(name in values and values[name].shape == s for name, s in block.shapes.items())


def fallback(block: Block, known: Mapping[str, Tensor] | Tensor) -> Prior:
    """Return the prior of a head whose shape has changed; raise for any other block."""
    if block.last:
        return Isotropic()
    mean = known if isinstance(known, Tensor) else known.get(block.weight)
    shape = block.matrix_shape if isinstance(known, Tensor) else block.shape
    raise IncompatibleError(
        f"The prior for {block.name!r} is for the shape "
        f"{'of other layers' if mean is None else tuple(mean.shape)}, but here it has {shape}"
        f"{' with its bias as a last column' * (isinstance(known, Tensor) and bool(block.bias))}. "
        f"Only the last layer may change shape. Give this one a prior of its own: "
        f"prior | dict.fromkeys({list(block.shapes)}, Isotropic())."
    )


def as_numbers(label: str, value: Any) -> Tensor:
    """Convert a prior's argument to a finite float tensor without a gradient."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"{label} must be numbers, not {value!r}.") from None
    if tensor.is_complex() or not tensor.isfinite().all():
        raise SettingError(f"{label} must be finite and real.")
    with torch.inference_mode(False):
        # A parameter would go on changing, and an inference tensor could not enter autograd.
        if tensor.requires_grad or tensor.is_inference() or not tensor.is_floating_point():
            tensor = tensor.detach().to(torch.float64, copy=True)
        return tensor.contiguous()  # as a file holds it, so that a loaded prior rounds alike
