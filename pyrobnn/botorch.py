"""A posterior as a BoTorch model, for Bayesian optimisation. It needs the extra `botorch`."""

from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from pyrobnn.errors import IncompatibleError
from pyrobnn.models import Gaussian
from pyrobnn.posterior import GaussianPosterior, Posterior
from pyrobnn.posterior.predictions.links import jittered_root
from pyrobnn.settings import Count, check

__all__ = ["as_model"]


def as_model(post: Posterior, *, num_samples: int = 128, seed: int = 0) -> Model:
    """Return a BoTorch `Model` of a regression's mean function, in the target's units.

    Its posterior is a multivariate normal, so analytic and Monte Carlo acquisition functions both
    take it. That is exact for linearised Laplace under `Gaussian`. Any other posterior gets the
    mean and the covariance of fixed draws of the function.

    Args:
        post: Fitted to a matrix of inputs, without `preprocessing`.
        num_samples: How many such draws.
        seed: Chooses them.
    """
    check("num_samples", num_samples, Count)
    if not isinstance(post, Posterior) or post.task != "regression" or len(post.target_shape) > 1:
        raise IncompatibleError(
            "as_model takes the posterior of a regression on one or more columns."
        )
    if post.preprocessing is not None:
        raise IncompatibleError(
            "A table's preprocessing has no gradients. Fit tensors, which fit standardises itself."
        )
    return _Surrogate(post, num_samples, seed)


class _Surrogate(Model):
    def __init__(self, post: Posterior, num_samples: int, seed: int) -> None:
        super().__init__()
        self._post, self._options = post, {"num_samples": num_samples, "seed": seed}

    @property
    def num_outputs(self) -> int:
        return (self._post.target_shape or (1,))[0]

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """Return the normal over the outputs at each batch of points, `X` of shape (..., q, d)."""
        lead, size = X.shape[:-2], X.shape[-2]
        mean, covariance = (part.to(X) for part in self._moments(X.reshape(-1, *X.shape[-2:])))
        if observation_noise is not False:
            noise = observation_noise
            if noise is True:
                noise = self._post.predict(X.flatten(0, -2), **self._options).aleatoric_std.square()
                noise = noise.reshape(*lead, size, -1)
            assert isinstance(noise, Tensor)
            noise = noise.to(X).expand(*lead, *mean.shape[1:]).reshape(len(mean), -1)
            covariance = covariance + noise.diag_embed()
        if output_indices is not None:
            kept = torch.arange(mean[0].numel()).view(size, -1)[:, output_indices].flatten()
            mean, covariance = mean[..., output_indices], covariance[:, kept][:, :, kept]
        # Nearby points make it singular to the network's precision.
        rounding = covariance.to(self._post.model.network.dtype)
        root = jittered_root(covariance.double(), rounding).to(X)
        covariance, mean = (
            (root @ root.mT).reshape(*lead, *root.shape[1:]),
            mean.reshape(*lead, size, -1),
        )
        if mean.shape[-1] == 1:
            result = GPyTorchPosterior(
                MultivariateNormal(mean[..., 0], to_linear_operator(covariance))
            )
        else:
            result = GPyTorchPosterior(
                MultitaskMultivariateNormal(mean, to_linear_operator(covariance))
            )
        return result if posterior_transform is None else posterior_transform(posterior=result, X=X)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means (batches, q, outputs) and the covariances of their flattened entries."""
        post = self._post
        is_exact = isinstance(post, GaussianPosterior) and post.predictive.linearized
        if is_exact and type(post.model.likelihood) is Gaussian:
            return post.joint(x, batched=True)  # type: ignore[attr-defined]
        draws = post.predictive_draws(x.flatten(0, 1), **self._options).outputs.flatten(0, 1)
        draws = draws.reshape(len(draws), len(x), -1).transpose(0, 1).double()
        centered = draws - (mean := draws.mean(1, keepdim=True))
        return mean.reshape(*x.shape[:2], -1), centered.mT @ centered / max(draws.shape[1] - 1, 1)
