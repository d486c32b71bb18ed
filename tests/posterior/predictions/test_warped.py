import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyrobnn as pb
from pyrobnn.data.tables.warp import Warp
from pyrobnn.posterior import RegressionPrediction
from pyrobnn.posterior.predictions.components import from_draws
from pyrobnn.posterior.predictions.warped import warped

LOC, NOISE, OWN = np.array([-0.4, 0.6]), np.array([0.5, 0.8]), np.array([0.3, 0.1])
WEIGHTS = np.array([0.3, 0.7])
WARPS = {
    "log": Warp(offset=2.0, knee=9.0, shift=1.2, scale=0.7),
    "floor": Warp(shift=1.0, scale=2.0),
}


def to_target(warp, z):
    w, bend = warp.shift + warp.scale * z, np.log(warp.knee + warp.offset)
    straight = warp.knee + (warp.knee + warp.offset) * (w - bend)
    return max(0, straight if w > bend else np.exp(w) - warp.offset)


def mixture(family):
    loc, noise, own, weights = (torch.tensor(part) for part in (LOC, NOISE, OWN, WEIGHTS))
    if family == "normal":
        base = RegressionPrediction(loc[:, None], noise[:, None], weights, own.reshape(2, 1, 1, 1))
        return base, stats.norm(LOC, np.sqrt(NOISE**2 + OWN))
    values = {"noise_scale": noise.reshape(2, 1)}
    base = from_draws(pb.StudentT(5), loc.reshape(2, 1, 1), values, (), weights)
    return base, stats.t(5, LOC, NOISE)


@pytest.mark.parametrize("family", ["normal", "t"])
@pytest.mark.parametrize("name", WARPS)
def test_results_are_those_of_the_target_by_numerical_integration(name, family):
    warp, (base, parts) = WARPS[name], mixture(family)
    prediction = warped(base, warp)
    z = np.sinh(np.linspace(-8, 8, 40_001))
    y, density, cdf = (
        np.array([to_target(warp, one) for one in z]),
        parts.pdf(z[:, None]) @ WEIGHTS,
        parts.cdf(z[:, None]) @ WEIGHTS,
    )
    mean = integrate.trapezoid(y * density, z)
    assert prediction.mean.item() == pytest.approx(mean, rel=1e-5)
    variance = integrate.trapezoid((y - mean) ** 2 * density, z)
    assert prediction.std.item() ** 2 == pytest.approx(variance, rel=1e-4)
    assert prediction.quantile(0.8).item() == pytest.approx(np.interp(0.8, cdf, y), rel=1e-5)
    assert prediction.quantile(0.01).item() == 0
    for at in (20_500, 23_500):  # on either side of the knee
        slope = (y[at + 1] - y[at - 1]) / (z[at + 1] - z[at - 1])
        crps = integrate.trapezoid((cdf - (y >= y[at])) ** 2, y)
        assert prediction.cdf([y[at]]).item() == pytest.approx(cdf[at])
        assert prediction.log_prob([y[at]]).item() == pytest.approx(np.log(density[at] / slope))
        assert prediction.crps([y[at]]).item() == pytest.approx(crps, rel=1e-3)
    zero = parts.cdf((np.log(warp.offset) - warp.shift) / warp.scale) @ WEIGHTS
    assert prediction.log_prob([0.0]).exp().item() == pytest.approx(zero)
    assert prediction.cdf([-1e-9]).item() == 0


def test_a_stray_zero_or_negative_target_has_a_finite_score():
    one = torch.ones(1, 1, dtype=torch.float64)
    base = RegressionPrediction(0 * one, 0.1 * one, one[0])
    prediction = warped(base, Warp(offset=1e-3, knee=100.0, shift=2.0))
    assert prediction.log_prob([0.0]).exp().item() == pytest.approx(1e-4)
    below = stats.halfcauchy(scale=np.exp(2)).logpdf(3.0) + np.log(1e-4)
    assert prediction.log_prob([-3.0]).item() == pytest.approx(below)


def test_far_from_both_ends_it_is_lognormal():
    one = torch.ones(1, 1, dtype=torch.float64)
    base = RegressionPrediction(3 * one, 0.4 * one, one[0], 0.09 * one.reshape(1, 1, 1, 1))
    prediction = warped(base, Warp(offset=1e-9, knee=1e9))
    of_the_mean = stats.lognorm(0.3, scale=np.exp(3 + 0.4**2 / 2))
    assert prediction.epistemic_std.item() == pytest.approx(of_the_mean.std())
    assert prediction.std.item() == pytest.approx(stats.lognorm(0.5, scale=np.exp(3)).std())


def test_a_very_wide_prediction_keeps_a_finite_mean():
    one = torch.ones(1, 1, dtype=torch.float64)
    prediction = warped(RegressionPrediction(0 * one, 1e6 * one, one[0]), WARPS["log"])
    assert prediction.mean.item() == pytest.approx(11 * 0.7e6 / np.sqrt(2 * np.pi), rel=1e-4)
