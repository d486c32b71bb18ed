"""Each likelihood's density, gradient and Fisher information, and the trial of a user's own."""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import kl_divergence

import pyrobnn as pb
from pyrobnn.inference.checks import bind
from pyrobnn.inference.targets import DirectTarget, TracedTarget
from tests.likelihoods import CASES, Gamma, NegativeBinomial, Ordinal, case, counts, positive
from tests.problems import QUICK, regression, small_net


def matrices(hessian, output):
    """Return H by its root, having checked its products against that."""
    root = hessian.root(output)
    found, v = torch.einsum("cni,cnj->nij", root, root), torch.randn(1, *output.shape).double()
    assert torch.allclose(hessian.multiply(output, v), (found @ v[..., None])[..., 0])
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_hot_loop_is_the_traced_model(name):
    net, likelihood, (x, y) = case(name, 12)
    model = pb.BNN(net.double(), likelihood=likelihood)
    model, found, _ = bind(model, model.rows((x, y)))
    direct = DirectTarget(model, model.rows((x, y)), found.output, num_data=30)
    traced = TracedTarget(model, (x, y, 30), {})
    position = torch.randn(2, direct.layout.size).double().requires_grad_()
    values = torch.stack([traced.potential(one) for one in position])
    stream = direct.gradients(position.detach().clone(), None, [torch.Generator()] * 2)
    assert torch.allclose(stream(), torch.autograd.grad(values.sum(), position)[0])
    assert torch.allclose(stream.potential(), values)


def test_large_counts_keep_their_digits_in_float32():
    y = torch.tensor([0.0, 1, 7, 1e3, 1e6])
    output = (y + 0.5 + y.sqrt()).log()
    expected = stats.poisson.logpmf(y.double(), output.double().exp())
    assert np.allclose(pb.Poisson().log_prob(output, y, {}), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("likelihood", "width", "tolerance"),
    [(pb.Poisson(), 2, 1e-9), (pb.Heteroscedastic((0.3, 2)), 4, 1e-9), (Gamma(), 2, 2e-3)],
)
def test_the_information_is_the_hessian_of_the_kl(likelihood, width, tolerance):
    output = torch.randn(5, width).double()

    def hessian_of_kl(row):
        here = likelihood.distribution(row, {})
        return torch.autograd.functional.hessian(
            lambda moved: kl_divergence(here, likelihood.distribution(moved, {})).sum(), row
        )

    expected = torch.stack([hessian_of_kl(row) for row in output])
    assert torch.allclose(matrices(likelihood.hessian({}), output), expected, tolerance, 1e-12)


@pytest.mark.parametrize("df", [1.5, 4.0])
def test_students_information_is_its_expected_squared_score(df):
    likelihood, output = pb.StudentT(df, 0.3), torch.randn(2, 1).double()
    expected = stats.t(df, scale=0.3).expect(lambda r: ((df + 1) * r / (df * 0.09 + r**2)) ** 2)
    assert np.allclose(matrices(likelihood.hessian({}), output), expected)
    assert np.allclose(matrices(pb.Likelihood.hessian(likelihood, {}), output), expected, rtol=0.01)


def test_the_information_of_counts_follows_from_their_distribution():
    output = torch.tensor([[-7.0], [0.0], [2.0], [9.0]]).double()
    for size in (0.5, 20.0):
        found = NegativeBinomial().hessian({"dispersion": torch.tensor([size])})
        expected = size * output.exp() / (size + output.exp())
        assert torch.allclose(matrices(found, output)[:, 0], expected, rtol=0.05)
    found = matrices(Ordinal((0.0,)).hessian({}), output)[:, 0]
    assert torch.allclose(found, output.sigmoid() * (-output).sigmoid())


def test_parameters_start_where_the_data_put_them():
    output = torch.zeros(2000, 1).double()
    y = torch.from_numpy(stats.t(4, scale=30).rvs((2000, 1), random_state=0))
    expected = stats.t.fit(y, fdf=4, floc=0)[2]
    assert pb.StudentT().initialize(output, y)["noise_scale"] == pytest.approx(expected, rel=1e-3)
    y = torch.from_numpy(stats.nbinom(0.5, 1 / 3).rvs((2000, 1), random_state=0))
    assert NegativeBinomial().initialize(output, y)["dispersion"] == pytest.approx(0.5, rel=0.15)


def own(distribution, **members):
    members["distribution"] = lambda self, output, values: distribution(output)
    return dataclass(frozen=True)(type(members.pop("name", "Own"), (pb.Likelihood,), members))()


class Undeclared(pb.Likelihood):
    def distribution(self, output, values):
        return dist.Normal(output, 1)


@dataclass(frozen=True)
class Inherited(pb.Gaussian):
    def distribution(self, output, values):
        return dist.Laplace(output, 1)


def test_a_likelihood_that_would_fail_later_is_refused_first():
    site = pb.Site("width", (), dist.Normal(0, 1))
    faults = {
        "dataclass": Undeclared(),
        "not its distribution's": Inherited(),
        "drop `to_event`": own(lambda f: dist.Normal(f, 1).to_event(1)),
        "keep the output's axes": own(lambda f: dist.Normal(f[..., 0], 1)),
        "leading axes": own(lambda f: dist.Normal(f[:, :1], 1)),
        "method cdf": own(lambda f: dist.VonMises(f, 1)),
        "its role": own(lambda f: dist.Normal(f, 1), sites=lambda *_: [site]),
        "own task": own(lambda f: dist.Bernoulli(logits=f), task="classification"),
    }
    for message, likelihood in faults.items():
        with pytest.raises(pb.IncompatibleError, match=message):
            pb.fit(pb.BNN(small_net(), likelihood=likelihood), regression(), QUICK["map"])


@pytest.mark.parametrize("row", [0, 17])
@pytest.mark.parametrize(
    ("likelihood", "data", "value"),
    [
        (pb.Poisson(), counts, 2.5),
        (pb.Poisson(), counts, -1),
        (NegativeBinomial(), counts, 0.5),
        (Gamma(), positive, -0.1),
        (Ordinal(), lambda: (counts()[0], counts()[1].clamp_max(3)), 4),
    ],
)
def test_an_impossible_target_is_named(likelihood, data, value, row):
    x, y = data()
    y = y.float().index_fill(0, torch.tensor(row), value)
    model = pb.BNN(small_net(2 if likelihood == Gamma() else 1), likelihood=likelihood)
    with pytest.raises(pb.DataError, match=f"{value:g} in row {row} "):
        pb.fit(model, (x, y), QUICK["map"])


def test_bad_settings_are_named():
    with pytest.raises(pb.SettingError, match="above 1"):
        pb.StudentT(1)
    with pytest.raises(pb.DataError, match="two outputs for each target"):
        pb.fit(pb.BNN(small_net(), likelihood=pb.Heteroscedastic()), regression())
