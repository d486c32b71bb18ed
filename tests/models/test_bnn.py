import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyrobnn as pb
from tests.problems import MEAN, TASKS, X, Y, linear_model, small_net, task, weight_and_bias


@pytest.fixture(autouse=True)
def _own_store():
    with pyro.get_param_store().scope():
        yield


def priors(model):
    return {name: prior for block, prior in model.plan.items() for name in block.shapes}


def test_the_trace_is_the_stated_density_and_scales_only_the_likelihood():
    values = {"weight": torch.tensor([[0.7]]).double(), "bias": torch.tensor([-0.2]).double()}
    trace = poutine.trace(poutine.condition(linear_model(), values)).get_trace(X, Y, num_data=12)
    normal = torch.distributions.Normal
    expected = 3 * normal(0.7 * X[:, 0] - 0.2, 0.5).log_prob(Y).sum()
    expected += normal(0.0, 1.0).log_prob(torch.tensor([0.7, -0.2])).sum()
    assert trace.log_prob_sum().item() == pytest.approx(float(expected), abs=1e-5)


def test_pyro_nuts_and_autonormal_find_the_conjugate_mean():
    mcmc = MCMC(NUTS(linear_model()), 120, 60, disable_progbar=True)
    mcmc.run(X, Y)
    assert torch.allclose(weight_and_bias(mcmc.get_samples()).mean(0), MEAN, atol=0.1)
    model = linear_model()
    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
    for _ in range(300):
        svi.step(X, Y)
    assert torch.allclose(weight_and_bias(guide.median())[0], MEAN, atol=0.15)


@pytest.mark.parametrize("name", TASKS)
def test_predictive_gives_the_same_outputs_in_parallel_and_in_turn(name):
    net, likelihood, (x, y) = task(name)
    model = pb.BNN(net, likelihood=likelihood)
    draws = Predictive(model, num_samples=4)(x, y)
    del draws["obs"]
    looped, parallel = (Predictive(model, draws, parallel=flag)(x) for flag in (False, True))
    assert torch.allclose(looped["output"], parallel["output"], atol=1e-6)
    assert looped["obs"].shape == parallel["obs"].shape
    assert looped["obs"].shape[:2] == (4, len(x))


def test_point_weights_are_params_that_two_models_do_not_share():
    net, likelihood, data = task("fixed noise")
    first, second = (pb.BNN(net, pb.LastLayer(), likelihood=likelihood) for _ in range(2))
    SVI(first, AutoNormal(first), pyro.optim.Adam({"lr": 0.1}), Trace_ELBO()).step(*data)
    second(*data)
    assert not first.with_stored_points().network.weights["0.weight"].equal(net[0].weight)
    assert second.with_stored_points().network.weights["0.weight"].equal(net[0].weight)
    assert first.network.weights["0.weight"].equal(net[0].weight)


def test_the_first_matching_pattern_wins_and_a_bias_can_have_its_own_prior():
    declared = {"*.bias": pb.Point(), "2": pb.Isotropic(0.5), "*": pb.Frozen()}
    model = pb.BNN(small_net(), declared, likelihood=pb.Gaussian())
    assert priors(model) == {
        "0.weight": pb.Frozen(),
        "0.bias": pb.Point(),
        "2.weight": pb.Isotropic(0.5),
        "2.bias": pb.Point(),
    }
    assert "Isotropic(scale=0.5)" in str(model)
    assert "5 of 26 weights are random" in str(model)


def test_bad_patterns_are_named():
    with pytest.raises(pb.SettingError, match=r"'0\.wieght' matches no.*Did you mean '0\.weight'"):
        pb.BNN(small_net(), {"0.wieght": pb.Point(), "*": pb.Point()}, likelihood=pb.Gaussian())
    with pytest.raises(
        pb.SettingError, match=r"No prior pattern matches the parameter '2\.weight'"
    ):
        pb.BNN(small_net(), {"0": pb.Point()}, likelihood=pb.Gaussian())
    with pytest.warns(pb.PyroBNNWarning, match="'2' is unused"):
        pb.BNN(small_net(), {"*": pb.Point(), "2": pb.Isotropic()}, likelihood=pb.Gaussian())
    with pytest.raises(pb.SettingError, match=r"call it: Isotropic\(\)"):
        pb.BNN(small_net(), pb.Isotropic, likelihood=pb.Gaussian())


def test_parameters_without_gradients_stay_frozen_unless_named():
    net = small_net()
    net[0].requires_grad_(False)
    assert priors(pb.BNN(net, likelihood=pb.Gaussian()))["0.weight"] == pb.Frozen()
    named = pb.BNN(net, {"0": pb.Isotropic(), "*": pb.Point()}, likelihood=pb.Gaussian())
    assert priors(named)["0.weight"] == pb.Isotropic()
    net.requires_grad_(False)
    assert priors(pb.BNN(net, likelihood=pb.Gaussian()))["0.weight"] == pb.Isotropic()


def test_the_last_layer_is_the_last_to_run():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(4, 1), nn.Linear(3, 4)

        def forward(self, x):
            return self.head(self.body(x).tanh())

    model = pb.BNN(HeadFirst(), pb.LastLayer(), likelihood=pb.Gaussian())
    post = pb.fit(model, task("gaussian")[2], pb.Laplace(), pretrained=True)
    assert [block.name for block in post.model.random_blocks()] == ["head"]


def test_the_axis_of_classes_follows_the_labels():
    resolve = pb.Categorical().resolve
    assert resolve(torch.zeros(2, 5, 4, 4), torch.zeros(2, 4, 4)).class_dim == -3
    assert resolve(torch.zeros(2, 7, 5), torch.zeros(2, 7)).class_dim == -1
    with pytest.raises(pb.DataError, match="class_dim"):
        resolve(torch.zeros(2, 5, 5), torch.zeros(2, 5))
    with pytest.raises(pb.DataError, match="Bernoulli"):
        resolve(torch.zeros(2, 1), torch.zeros(2))
