"""Any Pyro kernel as a method."""

import functools
import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

import pyrobnn as pb
from pyrobnn.inference.runtime.checkpoints import folder
from tests.problems import (
    COVARIANCE,
    MEAN,
    X,
    Y,
    linear_model,
    regression,
    small_net,
    weight_and_bias,
)
from tests.pyro_models import grouped_data, levels

QUICK = pb.MCMC(NUTS, 6, 2, 4, options={"max_tree_depth": 2})


def test_nuts_matches_a_conjugate_posterior():
    method = pb.MCMC(
        NUTS, num_samples=2000, num_chains=1, warmup_steps=100, options={"max_tree_depth": 3}
    )
    draws, std = (
        weight_and_bias(pb.fit(linear_model(), (X, Y), method).draws),
        COVARIANCE.diag().sqrt(),
    )
    assert draws.std(0).allclose(std, rtol=0.05)
    assert ((draws.mean(0) - MEAN).abs() < 0.1 * std).all()


class Counting(MCMCKernel):
    """The least that Pyro asks of a kernel. It adds 1 to each unconstrained site."""

    initial_params = None

    def __init__(self, model):
        self.model = model

    def sample(self, params):
        return {name: value + 1 for name, value in params.items()}


@pytest.mark.parametrize("is_bnn", [True, False])
def test_a_kernels_draws_are_mapped_onto_the_supports(is_bnn):
    model, data = pb.BNN(small_net(), likelihood=pb.Gaussian()), regression()
    if not is_bnn:
        model, data = levels(), grouped_data()
    post = pb.fit(model, data, pb.MCMC(Counting, 3, 1, 0))
    values = post.predictive_draws(data[0]).values
    noise = values["noise_scale" if is_bnn else "noise"].flatten()
    assert noise.log().diff().allclose(torch.ones(2), atol=1e-4)


def test_a_function_builds_the_kernel_and_the_record_names_it(tmp_path):
    method = pb.MCMC(functools.partial(NUTS, max_tree_depth=2), 6, 2, 4)
    post = pb.fit(levels(), grouped_data(), method)
    assert post.draws["(latents)"].equal(pb.fit(levels(), grouped_data(), QUICK).draws["(latents)"])
    post.save(tmp_path / "post")
    settings = pb.load(tmp_path / "post", levels()).record.settings
    assert (settings["kernel"], settings["options"]) == ("NUTS", {"max_tree_depth": 2})


@pytest.mark.parametrize("name", ["RandomWalkKernel", "MCLMCKernel", "SGHMCKernel"])
def test_kernels_go_by_name_and_hold_the_points(name):
    model = pb.BNN(small_net(), pb.LastLayer(), likelihood=pb.Gaussian())
    options = {} if "Walk" in name else {"steps_per_sample": 2}
    post = pb.fit(model, regression(), pb.MCMC(name, 20, 1, 20, options=options), pretrained=True)
    assert post.has_chains and post.draws["2.weight"].std(1).min() > 0
    assert not list(pyro.get_param_store().keys() & {"0.weight"})


def test_workers_and_a_resumed_run_give_the_same_draws(tmp_path, monkeypatch):
    fit = functools.partial(pb.fit, levels(), grouped_data(), QUICK)
    whole = fit().draws["(latents)"]
    assert not whole[0].equal(whole[1]) and fit(workers=2).draws["(latents)"].equal(whole)
    calls, sample = itertools.count(), NUTS.sample

    def stopping(kernel, params):
        if next(calls) == 17:
            raise KeyboardInterrupt
        return sample(kernel, params)

    monkeypatch.setattr(NUTS, "sample", stopping)
    monkeypatch.setattr(folder.Loop, "is_due", lambda *_: True)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, on_interrupt="raise")
    assert fit(checkpoint=tmp_path).draws["(latents)"].equal(whole)
    assert next(calls) == 18 + 4 + 3  # one warm-up again, and the draws that were missing


def test_what_is_no_kernel_is_refused():
    with pytest.raises(pb.SettingError, match="not a kernel"):
        pb.MCMC(NUTS(linear_model()))
    with pytest.raises(pb.SettingError, match="Did you mean 'NUTS'"):
        pb.MCMC("nuts")
    with pytest.raises(pb.SettingError, match="depth"):
        pb.MCMC(NUTS, options={"depth": 3})
    with pytest.raises(pb.SettingError, match="must return an MCMCKernel"):
        pb.fit(linear_model(), (X, Y), pb.MCMC(lambda model: model))


def test_bounds_that_move_are_refused_for_pyros_kernels():
    def model(x, y=None):
        top = pyro.sample("top", dist.Exponential(1.0))
        pyro.sample(
            "y", dist.Normal(pyro.sample("w", dist.Uniform(0.0, top)) * x[:, 0], 1.0), obs=y
        )

    with pytest.raises(pb.IncompatibleError, match="bounds of 'w'"):
        pb.fit(model, (X, Y), QUICK)
