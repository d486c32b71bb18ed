"""How many numbers a posterior takes."""

from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.correlated import CorrelatedPosterior
from pyrobnn.posterior.gaussian import GaussianPosterior
from pyrobnn.posterior.mixture import MixturePosterior


def count_parameters(posterior: Posterior) -> int:
    """Count the numbers that the fit produced and that predictions need.

    These are the `Point()` weights, with VI's means, scales and covariance, Laplace's mode and
    curvature, or a sampler's stored draws, over all members. `Frozen()` weights do not count.
    """
    if isinstance(posterior, MixturePosterior):
        return sum(map(count_parameters, posterior.members))
    model = posterior.model
    weights = model.network.weights
    count = sum(weights[name].numel() for name in model.point_names())
    if isinstance(posterior, GaussianPosterior):
        count += model.num_random
    if isinstance(posterior, CorrelatedPosterior) and posterior.triangular:
        size = posterior.layout.size
        count -= size * (size + 1) // 2  # the zeros of the triangle
    return count + sum(tensor.numel() for tensor in posterior.state()[1].values())
