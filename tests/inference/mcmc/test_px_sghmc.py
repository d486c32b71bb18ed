import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference import PXSGHMCKernel
from pyrobnn.study.arms import Arm
from pyrobnn.study.model import Model
from tests.problems import classification, regression, small_net

SHORT = {"num_samples": 3, "num_chains": 2, "warmup_steps": 1, "steps_per_sample": 5}


def classifier():
    return pb.BNN(small_net(3), pb.Expanded(), likelihood=pb.Categorical())


def test_a_product_of_three_normals_matches_importance_sampling():
    p, q = torch.randn(2, 1_000_000, dtype=torch.float64) * 0.5**0.5
    w = p * torch.randn_like(p) * q
    weights = (-((1 - w) ** 2) / (2 * 0.25)).softmax(0)
    mean, variance = float(weights @ w), float(weights @ w**2 - (weights @ w) ** 2)
    assert (mean, variance) == pytest.approx((0.326, 0.170), abs=0.003)

    prior = pb.Expanded(scale=1.0, factor_scale=0.5**0.5, outer=True)
    model = pb.BNN(nn.Linear(1, 1, bias=False), prior, likelihood=pb.Gaussian(0.5))
    dynamics = {"step_size": 0.02, "friction": 3.0, "expansion_friction": 1.0}
    method = pb.PXSGHMC(num_samples=40, num_chains=256, warmup_steps=15, **dynamics)
    post = pb.fit(model, (torch.ones(1, 1), torch.ones(1)), method)
    assert list(post.draws) == ["weight"]
    assert post.draws["weight"].mean() == pytest.approx(mean, abs=0.02)
    assert post.draws["weight"].var() == pytest.approx(variance, abs=0.015)


def test_each_role_has_its_friction_under_plain_pyro():
    def model():
        pyro.sample("p", dist.Normal(0.0, 1.0), infer={"role": "expansion"})
        pyro.sample("v", dist.Normal(0.0, 1.0))

    options = {"step_size": 0.1, "friction": 5.0, "temperature": 0.0, "steps_per_sample": 20}
    kernel = PXSGHMCKernel(model, expansion_friction=0.5, **options)
    start = {"p": torch.tensor(1.0), "v": torch.tensor(1.0)}
    mcmc = pyro.infer.MCMC(kernel, 1, 0, initial_params=start, disable_progbar=True)
    mcmc.run()
    for name, friction in {"p": 0.5, "v": 5.0}.items():
        position, momentum = 1.0, 0.0
        for _ in range(20):
            momentum = (1 - 0.1 * friction) * momentum - 0.1 * position
            position += 0.1 * momentum
        assert mcmc.get_samples()[name].item() == pytest.approx(position, abs=1e-5)


def test_at_equal_friction_it_is_sghmc():
    model, dynamics = classifier(), {"step_size": 0.01, "friction": 4.0, "batch_size": 8, **SHORT}
    methods = pb.SGHMC(**dynamics), pb.PXSGHMC(expansion_friction=4.0, **dynamics)
    plain, px = (pb.fit(model, classification(), method) for method in methods)
    torch.testing.assert_close(px.draws, plain.draws)
    assert list(px.draws) == list(model.network.weights)


def test_what_is_left_out_keeps_the_factors_cool_on_minibatches():
    model, data = classifier(), classification(2000)
    sizes = {"num_samples": 20, "num_chains": 2, "warmup_steps": 10, "batch_size": 16}

    def run(**dynamics):
        post = pb.fit(model, data, pb.PXSGHMC(**sizes, **dynamics))
        return post, float(post.sample_stats["expansion_temperature"].mean())

    with pytest.warns(pb.PyroBNNWarning):
        post, kinetic = run(step_size=5e-4, friction=200.0, expansion_friction=2.0)
    assert kinetic > 2 and "factors ran at" in post.record.warnings[-1]
    post, kinetic = run(step_size=5e-4, friction=200.0)
    assert kinetic == pytest.approx(1, abs=0.25)
    assert post.record.settings["expansion_friction"] > 20


@pytest.mark.filterwarnings("ignore:A chain hardly moved:pyrobnn.PyroBNNWarning")
def test_a_found_step_makes_room_for_a_given_friction():
    model, data = classifier(), classification(2000)
    methods = (pb.PXSGHMC(expansion_friction=f, batch_size=16, **SHORT) for f in (0.1, 0.2))
    low, high = (pb.fit(model, data, method).record.settings for method in methods)
    assert high["step_size"] == pytest.approx(2 * low["step_size"], rel=0.1)  # heat goes as ε / γ
    assert low["expansion_friction"] == 0.1


def test_full_batches_leave_the_factors_a_tenth_of_the_friction():
    settings = pb.fit(classifier(), classification(), pb.PXSGHMC(**SHORT)).record.settings
    assert settings["expansion_friction"] == pytest.approx(settings["friction"] / 10, rel=1e-4)


def test_defaults_follow_a_falling_noise_scale():
    x = torch.randn(250, 6)
    model = pb.BNN(pb.MLP(6, 1), pb.Expanded(), likelihood=pb.Gaussian())
    method = pb.PXSGHMC(num_samples=2, num_chains=2, warmup_steps=20)
    post = pb.fit(model, (x, x[:, 0].abs() + 0.01 * torch.randn(250)), method)
    assert post.draws["noise_scale"].max() < 0.1 and not post.record.warnings


def test_defaults_do_not_run_away_on_separable_classes():
    model = pb.BNN(pb.MLP(3, 3, hidden=[8, 8]), pb.Expanded(), likelihood=pb.Categorical())
    method = pb.PXSGHMC(num_samples=30, num_chains=2, warmup_steps=10, steps_per_sample=15)
    post = pb.fit(model, classification(200), method)
    assert post.sample_stats["kinetic_temperature"].mean() < 1.6
    assert pb.diagnostics.evaluate(post, classification(400))["nll"] < 0.2


@pytest.mark.parametrize("options", [{"sgld": True}, {"schedule": "cyclical", "batch_size": 2}])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_conv_nets_with_frn(device, options, tmp_path):
    net = nn.Sequential(nn.Conv2d(1, 3, 2), pb.FRN(3), nn.Conv2d(3, 2, 2), nn.Flatten())
    x, y = torch.randn(6, 1, 3, 3), torch.randint(2, (6,))
    model = pb.BNN(net, pb.Expanded(2, 2), likelihood=pb.Categorical())
    post = pb.fit(model, (x, y), pb.PXSGHMC(**SHORT, **options), device=device)
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", net, device=device)
    assert str(loaded.model) == str(post.model)
    assert loaded.predict(x).probs.equal(post.predict(x).probs)
    assert post.predict(x).ambiguity.min() > 0


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.Expanded(0, 0)])
def test_it_needs_factors(prior):
    model = pb.BNN(small_net(), prior, likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match="Expanded"):
        pb.fit(model, regression(), pb.PXSGHMC())
    with pytest.raises(pb.IncompatibleError, match="Expanded"):
        PXSGHMCKernel(model).setup(0, *regression())


@pytest.mark.parametrize("options", [{"sgld": True}, {"step_size": 0.5}])
def test_a_friction_that_makes_no_sampler(options):
    with pytest.raises(pb.SettingError, match="expansion_friction"):
        pb.PXSGHMC(expansion_friction=3.0, **options)


def test_a_declared_model_without_a_prior_is_expanded():
    (candidate,) = Arm(method={"type": "PXSGHMC"}).candidates(Model())
    assert candidate.model.prior == {"type": "Expanded"}
