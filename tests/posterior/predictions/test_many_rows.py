"""What a prediction costs, counted in numbers held and passed over, and its hardest quantiles."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.overrides import TorchFunctionMode

import pyrobnn as pb
from pyrobnn.posterior import RegressionPrediction
from pyrobnn.posterior.predictions.blend import blend_predictions
from pyrobnn.posterior.predictions.components import from_draws


class Meter(TorchFunctionMode):
    """Notes the largest tensor that is made, and how many values of a CDF are computed."""

    def __init__(self):
        super().__init__()
        self.largest = self.cdfs = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result._is_view():
            self.largest = max(self.largest, result.numel())
            self.cdfs += result.numel() * any(name in func.__name__ for name in ("erf", "_ndtr"))
        return result


def draws(likelihood, rows=4000):
    outputs = torch.randn(rows, 1) + 0.1 * torch.randn(300, rows, 1)
    return from_draws(likelihood, outputs, {}, ())


@pytest.mark.parametrize("kind", ["normal", "student", "poisson", "stack"])
def test_no_result_makes_a_tensor_as_large_as_the_draws(kind):
    likelihood = {"student": pb.StudentT(scale=0.3), "poisson": pb.Poisson()}
    halves = [draws(likelihood.get(kind, pb.Gaussian(0.3)), 1000) for _ in range(2)]
    with Meter() as meter:
        prediction, y = type(halves[0]).join(halves).rescaled(0.0, 1.0), torch.ones(2000)
        prediction = blend_predictions([prediction], [1.0]) if kind == "stack" else prediction
        results = [
            *prediction.interval(),
            prediction.std,
            prediction.log_prob(y),
            prediction.cdf(y),
        ]
    assert all(result.shape == y.shape for result in results)
    assert meter.largest < 300 * 2000 / 2


def test_an_interval_takes_a_few_passes_over_the_draws():
    prediction = draws(pb.Gaussian(0.3))
    with Meter() as meter:
        low, high = prediction.interval()
    assert meter.cdfs < 7 * 300 * 4000
    below = stats.norm(prediction.loc[:, :50], 0.3).cdf(torch.stack([low, high])[:, None, :50])
    assert np.allclose(below.mean(1), [[0.05], [0.95]], rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("noise", [1e-4, 0.1, 30.0])
def test_quantiles_of_far_apart_and_unlike_components_are_found(noise, dtype):
    loc = torch.distributions.Cauchy(0, 1).sample((7, 200)).to(dtype)
    scale = noise * (2 * torch.randn_like(loc)).exp()
    weights = (2 * torch.randn(7, dtype=dtype)).softmax(0)
    prediction = RegressionPrediction(loc, scale, weights).rescaled(0.0, 1.0)
    parts = stats.norm(loc.double(), scale.double())
    shares = (weights.double() / weights.double().sum()).numpy()
    for q in (1e-9, 0.01, 0.5, 0.999):
        found = prediction.quantile(q).numpy()
        size = loc.abs().amax(0).numpy() + abs(found) + scale.amax(0).numpy()
        reach = 50 * torch.finfo(dtype).eps * size
        slack = 100 * torch.finfo(dtype).eps * min(q, 1 - q) + 1e-15
        assert (shares @ parts.cdf(found - reach) <= q + slack).all()
        assert (shares @ parts.cdf(found + reach) >= q - slack).all()


def test_quantiles_of_counts_over_many_orders_of_size_are_found():
    outputs = 6 * torch.randn(5, 100, 1, dtype=torch.float64).clamp(-2, 2)
    prediction, parts = from_draws(pb.Poisson(), outputs, {}, ()), stats.poisson(outputs.exp())
    for q in (0.01, 0.37, 0.99):
        found = prediction.quantile(q).numpy()[:, None]
        assert (parts.cdf(found - 1).mean(0) < q + 1e-6).all()
        assert (parts.cdf(found).mean(0) >= q - 1e-6).all()
