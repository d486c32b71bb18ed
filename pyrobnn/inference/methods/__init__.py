"""The methods that `fit` takes, one to a file."""

from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.methods.diffusion import LaplaceDiffusion
from pyrobnn.inference.methods.ensemble import Ensemble
from pyrobnn.inference.methods.laplace import Laplace
from pyrobnn.inference.methods.map import MAP
from pyrobnn.inference.methods.nuts import NUTS
from pyrobnn.inference.methods.px_sghmc import PXSGHMC
from pyrobnn.inference.methods.sghmc import SGHMC
from pyrobnn.inference.methods.swag import SWAG
from pyrobnn.inference.methods.vi import VI

__all__ = [
    "MAP",
    "METHODS",
    "NAMED_METHODS",
    "NUTS",
    "PXSGHMC",
    "SGHMC",
    "SWAG",
    "VI",
    "Ensemble",
    "Laplace",
    "LaplaceDiffusion",
    "Method",
]

METHODS: dict[str, type[Method]] = {
    method.__name__: method
    for method in (MAP, Laplace, LaplaceDiffusion, SGHMC, PXSGHMC, NUTS, VI, SWAG, Ensemble)
}
"""Each method by its class name, as TOML files give it."""

NAMED_METHODS: dict[str, Method] = {
    method.name: method for method in (*(kind() for kind in METHODS.values()), VI(guide="singular"))
}
"""Each method with its defaults, by its name on the command line."""
