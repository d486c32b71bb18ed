"""What a fit takes over from the fits that its learned priors come from."""

from torch import Tensor

from pyrobnn.models import BNN, Frozen
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.models.priors.learned import Inherited, Source
from pyrobnn.models.priors.matrix_normal import MatrixNormal
from pyrobnn.network import scaling

Whitened = MatrixNormal | JointNormal


def prior_start(model: BNN) -> dict[str, Tensor]:
    """Return the means of the model's learned priors, and the buffers of their sources."""
    buffers, start = dict(model.network.module.named_buffers()), {}
    buffers = {name: buffers[name] for name in buffers.keys() - scaling.among(buffers).keys()}
    frozen = {b.module for b, prior in model.plan.items() if type(prior) is Frozen}
    for source in sources(model):
        for name, buffer in source.buffers.items():
            kept = name.rpartition(".")[0] in frozen
            if name in buffers and buffers[name].shape == buffer.shape and not kept:
                start[name] = buffer
    for block, prior in model.plan.items():
        if isinstance(prior, Whitened):
            start |= prior.center(block)
    return start


def sources(model: BNN) -> list[Source]:
    """List the fits that the model's priors come from, each once."""
    priors = (p for p in model.plan.values() if isinstance(p, Whitened | Inherited))
    return list(dict.fromkeys(prior.source for prior in priors if prior.source is not None))
