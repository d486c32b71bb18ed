"""A prior that is centred on a trained network."""

import torch
from torch import nn

from pyrobnn.errors import SettingError
from pyrobnn.models import BNN, Categorical
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.transfer import LearnedPrior, PriorBuilder
from pyrobnn.settings import Positive, check


@torch.no_grad()
@torch.inference_mode(False)
def centered_prior(
    source: Posterior | nn.Module, scale: float, *, fresh_head: bool = False
) -> LearnedPrior:
    """Return N(source's weights, scale²) on every weight: the baseline for a learned prior.

    Args:
        source: A network, or a posterior: its mode or mean, or else its first chain's last draw.
            A posterior's `Point()` and `Frozen()` weights stay frozen at its values.
        scale: The standard deviation.
        fresh_head: Give the last layer `Isotropic()`, as it gets anyway if its shape changes.
    """
    check("centered_prior(scale=...)", scale, Positive)
    if isinstance(source, Posterior):
        return PriorBuilder(source.model, source.start(0), 1.0, fresh_head).centered(scale)
    if not isinstance(source, nn.Module):
        raise SettingError(
            f"centered_prior needs a posterior or a network, not a {type(source).__name__}."
        )
    model = BNN(source, likelihood=Categorical())  # for its blocks alone
    doubt = "it is centred on a network that was trained elsewhere"
    return PriorBuilder(model, model.network.state_dict({}), 1.0, fresh_head, doubt).centered(scale)
