"""The plan: which prior each block of a network gets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import Tensor

from pyrobnn.errors import SettingError, warn
from pyrobnn.models.priors import Frozen, Isotropic, Point, Prior
from pyrobnn.network import Block
from pyrobnn.settings import suggest


@dataclass(frozen=True)
class LastLayer:
    """`prior` on the last layers and `Point()` everywhere else.

    A last layer has a weight matrix, reaches the output and feeds no other such layer, so each head
    of a network is one. Until the model has seen an input, it is the last one registered.
    """

    prior: Prior = field(default_factory=Isotropic)

    def __post_init__(self) -> None:
        _check_prior(self.prior, "LastLayer's argument")


Priors: TypeAlias = Prior | LastLayer | Mapping[str, Prior]
Plan: TypeAlias = dict[Block, Prior]


def make_plan(
    blocks: list[Block],
    priors: Priors,
    weights: Mapping[str, Tensor],
    fixed: Collection[str] = (),
    last_layers: Collection[str] = (),
) -> Plan:
    """Give each block its prior, splitting off a bias whose prior differs from its weight's.

    Args:
        blocks: The network's blocks.
        priors: One prior, or glob patterns over module and parameter names; the first match wins.
        weights: The network's parameters, which a prior's `resolve` may look at.
        fixed: Parameters with `requires_grad=False`, which only a pattern other than "*" can
            keep from being `Frozen()`.
        last_layers: The modules that `LastLayer` means, if they are known.
    """
    if isinstance(priors, LastLayer):
        if not last_layers:
            last_layers = [([b for b in blocks if b.kind != "vector"] or blocks)[-1].module]
        # A head that is tied to an earlier layer is listed under that layer's name.
        matching = [
            name
            for block in blocks
            for name in block.shapes
            if any(_within(alias, last) for alias in _aliases(block, name) for last in last_layers)
        ]
        priors = {**dict.fromkeys(matching, priors.prior), "*": Point()}
        chosen, winners = _choose(blocks, priors, fixed)
    else:
        if not isinstance(priors, Mapping):
            _check_prior(priors, "prior")
            priors = {"*": priors}
        for pattern, prior in priors.items():
            _check_prior(prior, f"The prior for {pattern!r}")
        chosen, winners = _choose(blocks, priors, fixed)
        for pattern in priors:
            if pattern not in winners.values() and pattern != "*":
                warn(f"The prior for {pattern!r} is unused: earlier patterns take all it matches.")

    plan: Plan = {}
    for block in blocks:
        whole = block.bias is None or chosen[block.bias] == chosen[block.weight]
        for part in [block] if whole else block.split():
            named = winners.get(part.weight) != "*"
            plan[part] = chosen[part.weight].resolve(part, weights, named)
    return plan


def _choose(
    blocks: list[Block], priors: Mapping[str, Prior], fixed: Collection[str]
) -> tuple[dict[str, Prior], dict[str, str]]:
    """Return each parameter's prior, and the pattern that gave it, if one did."""
    known = {name: _known_as(block, name) for block in blocks for name in block.shapes}
    matches = {
        pattern: {
            name
            for name, labels in known.items()
            if any(label == pattern or fnmatchcase(label, pattern) for label in labels)
        }
        for pattern in map(str, priors)
    }
    for pattern, names in matches.items():
        if not names:
            labels = dict.fromkeys(label for labels in known.values() for label in labels)
            raise SettingError(
                f"The prior pattern {pattern!r} matches no module or parameter. "
                f"{suggest(pattern, labels)}"
            )
    chosen: dict[str, Prior] = {}
    winners = {}
    by_pattern = {str(pattern): prior for pattern, prior in priors.items()}
    for name in known:
        winner = next((pattern for pattern, names in matches.items() if name in names), None)
        if name in fixed and winner in (None, "*"):
            chosen[name] = Frozen()
        elif winner is None:
            raise SettingError(
                f"No prior pattern matches the parameter {name!r}. End the dict with a "
                f"catch-all, such as '*': Isotropic(), '*': Point() or '*': Frozen()."
            )
        else:
            chosen[name], winners[name] = by_pattern[winner], winner
    return chosen, winners


def _within(parameter: str, module: str) -> bool:
    return parameter.startswith(f"{module}.") if module else "." not in parameter


def _aliases(block: Block, name: str) -> list[str]:
    is_bias = name == block.bias
    tied = [
        a for a in block.aliases if block.bias is None or ("bias" in a.split(".")[-1]) == is_bias
    ]
    return [name, *tied]


def _known_as(block: Block, name: str) -> list[str]:
    """List a parameter's names and those of the modules around it."""
    paths = [alias.split(".") for alias in _aliases(block, name)]
    return [".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)]


def _check_prior(prior: object, label: str) -> None:
    if not isinstance(prior, Prior):
        hint = f"; call it: {prior.__name__}()" if isinstance(prior, type) else ""
        raise SettingError(f"{label} must be a prior such as Isotropic(), not {prior!r}{hint}.")
