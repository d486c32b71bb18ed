"""Opening a saved posterior."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyrobnn.errors import FormatError, SettingError
from pyrobnn.models import Likelihood
from pyrobnn.models.plan import LastLayer, Priors
from pyrobnn.models.priors import PRIORS
from pyrobnn.models.priors.base import Prior
from pyrobnn.posterior.base import FORMS, Posterior
from pyrobnn.posterior.io import packing
from pyrobnn.posterior.io.packing import Saved


def load(
    path: str | os.PathLike[str],
    net: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    *,
    prior: Priors | None = None,
    likelihood: Likelihood | None = None,
    classes: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
) -> Posterior:
    """Open a saved posterior. Nothing is unpickled, and nothing that the file names is imported.

    Args:
        path: A file that `Posterior.save` wrote.
        net: The architecture, unless it is a built-in one. Its weights play no part, but for
            frozen ones that the file left out. For a
            progressive network whose tasks differ in it, a `ModuleList` with each task's; for
            a stack of several networks, a dict by the members' names. For a posterior of a Pyro
            model, that model.
        prior: Supplies the classes of any priors of your own. Their settings come from the file.
        likelihood: Likewise, for a likelihood of your own.
        classes: Or the classes themselves, by name.
        device: Where to predict. Left out, it is the device of `net`, or the CPU.

    Raises:
        FormatError: If the file is damaged, foreign or too new, or is for another network.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {os.fspath(path)!r}.")
    if device is None:
        nets = net.values() if isinstance(net, Mapping) else [] if net is None else [net]
        modules = (one for one in nets if isinstance(one, nn.Module))
        device = next((p.device for one in modules for p in one.parameters()), "cpu")
    priors = prior.values() if isinstance(prior, Mapping) else [prior]
    given = [item.prior if isinstance(item, LastLayer) else item for item in (*priors, likelihood)]
    known = {
        type(item).__name__: type(item) for item in given if isinstance(item, Prior | Likelihood)
    }
    known = PRIORS | known | dict(classes or {})
    try:
        return Saved(*packing.read(path), net, FORMS, known, torch.device(device)).restore()
    except SettingError as error:
        raise FormatError(
            f"{path} cannot be rebuilt. {error} If it uses a class of your own, pass one as "
            f"prior= or likelihood=; otherwise a newer pyrobnn wrote it."
        ) from None
