"""VI's guides against Pyro's ELBO, conjugate posteriors and quadrature."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.autoguide.utils import deep_setattr
from torch import nn
from torch.distributions import kl_divergence

import pyrobnn as pb
from pyrobnn.inference import AutoSingular
from pyrobnn.inference.methods import NAMED_METHODS
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.vi.elbo import CorrelatedELBO, MeanFieldELBO
from pyrobnn.posterior import MeanFieldPosterior
from tests.inference.targets.test_targets import targets
from tests.problems import (
    COVARIANCE,
    MEAN,
    X,
    Y,
    linear_model,
    regression,
    small_net,
    summary,
    weight_and_bias,
)

GUIDES = ("mean_field", "singular", "low_rank", "full")


@pytest.fixture(autouse=True)
def _own_store():
    with pyro.get_param_store().scope():
        yield


def mean_field(model, loc, scale):
    return MeanFieldPosterior(model, (), (1,), loc, scale)


@pytest.mark.parametrize(
    ("widths", "prior", "count"),
    [
        ((1, 100, 100, 1), pb.ScaleMixture(), 20_802),
        ((1, 100, 100, 1), {"hidden.1": pb.LowRank(16), "*": pb.ScaleMixture()}, 7_202),
        ((784, 1200, 1200, 10), {"*.bias": pb.Point(), "*": pb.ScaleMixture()}, 4_788_010),
        (
            (784, 1200, 1200, 10),
            {"*.bias": pb.Point(), "output": pb.LowRank(10), "*": pb.LowRank(25)},
            245_810,
        ),
        ((784, 1200, 1200, 10), pb.RankOne(), 2_406_398),
    ],
)
def test_the_published_parameter_counts(widths, prior, count):
    net = pb.MLP(widths[0], widths[-1], hidden=widths[1:-1])
    data = torch.randn(2, widths[0]), torch.randn(2, widths[-1])
    post = pb.fit(pb.BNN(net, prior, likelihood=pb.Gaussian(1.0)), data, pb.VI(epochs=1))
    assert post.record.num_parameters == count


def test_draws_have_the_moments_of_a_product():
    layer = nn.Linear(4, 3, bias=False).double()
    model = pb.BNN(layer, pb.LowRank(2, fallback=False), likelihood=pb.Gaussian(1.0))
    a, b, s, t = (torch.rand(rows, 2, dtype=torch.float64) for rows in (3, 4, 3, 4))
    post = mean_field(model, {"weight:a": a, "weight:b": b}, {"weight:a": s, "weight:b": t})
    draws = model.weights(post.sample(40_000))["weight"]
    rows, columns = torch.eye(3).double(), torch.eye(4).double()
    covariance = (
        torch.einsum("ip,ik,jk,qk->ijpq", rows, s**2, b, b)
        + torch.einsum("jq,jk,ik,pk->ijpq", columns, t**2, a, a)
        + torch.einsum("ip,jq,ik,jk->ijpq", rows, columns, s**2, t**2)
    )
    torch.testing.assert_close(draws.mean(0), a @ b.T, atol=0.03, rtol=0)
    found = draws.flatten(1).T.cov()
    torch.testing.assert_close(found, covariance.reshape(12, 12), atol=0.03, rtol=0.04)
    assert (torch.linalg.matrix_rank(draws[:100]) == 2).all()


@pytest.mark.parametrize(
    ("loc", "scale", "integral"), [(0.3, 0.05, 3.23513), (0, 0.02, 2.71556), (0, 0.1, 2.21723)]
)
def test_the_mixture_kl_is_estimated_without_bias_and_bounded_above(loc, scale, integral):
    size = 200_000
    net = nn.Linear(size, 1, bias=False).double()
    model = pb.BNN(net, pb.ScaleMixture(), likelihood=pb.Gaussian(1.0))
    rows = model.rows((torch.zeros(1, size), torch.zeros(1)))
    locs, scales = (torch.full((1, size), v, dtype=torch.float64) for v in (loc, scale))
    elbo = MeanFieldELBO(DirectTarget(model, rows, torch.zeros(1, 1)), locs[0], scales[0], 1, 0)
    elbo.gradient(1.0)
    assert elbo.loss() / size == pytest.approx(integral, abs=0.015)
    bound = mean_field(model, {"weight": locs}, {"weight": scales}).kl_divergence() / size
    assert integral - 1e-5 < bound < integral + 1.5


@pytest.mark.parametrize(
    ("prior", "entry"),
    [
        (pb.ScaleMixture(0.7, 0.7), dist.Normal(0.0, 0.7)),
        (pb.Isotropic(0.7), dist.Normal(0.0, 0.7)),
        (pb.IID(dist.Laplace(0.0, 0.7)), dist.Laplace(0.0, 0.7)),
    ],
)
def test_the_kl_is_exact_where_it_can_be(prior, entry):
    model = pb.BNN(nn.Linear(1, 1, bias=False), prior, likelihood=pb.Gaussian(1.0))
    post = mean_field(model, {"weight": torch.tensor([[0.4]])}, {"weight": torch.tensor([[0.2]])})
    grid, guide = torch.linspace(-2, 3, 20_001, dtype=torch.float64), dist.Normal(0.4, 0.2)
    terms = guide.log_prob(grid).exp() * (guide.log_prob(grid) - entry.log_prob(grid))
    assert post.kl_divergence() == pytest.approx(torch.trapezoid(terms, grid).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("prior", "message"),
    [(pb.RankOne(), "infinite"), (pb.IID(dist.StudentT(3.0, 0.0, 1.0)), "no closed form")],
)
def test_no_kl_is_guessed(prior, message):
    model = pb.BNN(small_net(), prior, likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match=message):
        pb.fit(model, regression(), pb.VI(epochs=1)).kl_divergence()


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus], ids=["by hand", "autograd"])
@pytest.mark.parametrize("entries", [pb.Isotropic(), pb.ScaleMixture(1.0, 0.2)])
def test_the_fast_loss_is_pyros_elbo_at_the_same_draw(entries, activation):
    prior = {"0": pb.LowRank(2, entries=entries), "*": pb.RankOne(entries)}
    direct, _ = targets("categorical", prior, activation, num_data=30)
    model, batch, layout = direct.model, (*direct.rows.tensors(), 30), direct.layout
    loc, scale = torch.randn(layout.size).double(), torch.rand(direct.num_latent).double()
    elbo = MeanFieldELBO(direct, loc, scale, 12, seed=0)
    slope, padding = elbo.gradient(0.3), torch.ones(layout.size - len(scale))

    guide = AutoSingular(model)
    guide(*batch)
    noise = layout.unflatten(torch.cat([elbo.noise, 0 * padding]))
    for name, value in layout.unflatten(torch.cat([scale, padding])).items():
        deep_setattr(guide.locs, name, layout.unflatten(loc)[name].clone())
        deep_setattr(guide.scales, name, value)

    class SameDrawAndWeight(poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            if msg["name"] in noise:
                msg["scale"] = 0.3
                if msg["value"] is None:
                    mean, spread = guide._get_loc_and_scale(msg["name"])
                    msg["value"] = mean + spread * noise[msg["name"]]

    exact = entries == pb.Isotropic()
    with SameDrawAndWeight():
        loss = (TraceMeanField_ELBO if exact else Trace_ELBO)().differentiable_loss(
            model, guide, *batch
        )
    # Trace_ELBO takes log q at the draw, where the fast loss has its mean.
    shift = 0 if exact else 0.3 * (1 - elbo.noise.square()).sum() / 2
    assert elbo.loss() == pytest.approx((loss - shift).item())
    loss.backward()
    store, prefix = pyro.get_param_store(), guide._pyro_name
    grads = {name: value.grad for name, value in store.named_parameters()}
    by_loc = layout.flatten({name: grads[f"{prefix}.locs.{name}"] for name in layout.shapes})
    torch.testing.assert_close(slope[: layout.size], by_loc)
    random = [grads[f"{prefix}.scales.{s.name}"].flatten() for s in direct.sites if not s.point]
    softplus_slope = 1 - (-scale).exp()
    torch.testing.assert_close(slope[layout.size :], torch.cat(random) / softplus_slope * scale)


@pytest.mark.parametrize("rank", [3, None])
def test_the_correlated_loss_has_the_kl_of_the_dense_covariance(rank):
    direct, _ = targets("gaussian")
    size = direct.layout.size
    elbo = CorrelatedELBO(
        direct, torch.randn(size).double(), torch.rand(size).double(), 12, 0, rank
    )
    raw = elbo.parameters[2 * size :].view(size, -1).normal_()
    if rank is None:
        raw.tril_(-1)
    slope = elbo.gradient(0.3)

    parameters = elbo.parameters.clone().requires_grad_()
    loc, scale = parameters[:size], parameters[size : 2 * size].exp()
    coupling = parameters[2 * size :].view(size, -1) / math.sqrt(rank or size)
    if rank is None:
        root = scale[:, None] * (coupling.tril(-1) + torch.eye(size))
        draw, covariance = loc + root @ elbo.noise, root @ root.T
    else:
        factor = scale[:, None] * coupling
        draw = loc + scale * elbo.noise + factor @ elbo.shared_noise
        covariance = factor @ factor.T + scale.square().diag()
    conditioned = poutine.condition(direct.model, direct.constrain(draw))
    trace = poutine.trace(conditioned).get_trace(*direct.rows.tensors())
    prior = dist.MultivariateNormal(direct.center, precision_matrix=direct.precision.diag())
    divergence = kl_divergence(dist.MultivariateNormal(loc, covariance), prior)
    loss = 0.3 * divergence - trace.log_prob_sum(lambda site, _: site == "obs")
    assert elbo.loss() == pytest.approx(loss.item())
    torch.testing.assert_close(slope, torch.autograd.grad(loss, parameters)[0])


@pytest.mark.parametrize("guide", ["low_rank", "full"])
def test_a_correlated_guide_finds_the_conjugate_posterior(guide):
    post = pb.fit(linear_model(), (X, Y), pb.VI(guide=guide, epochs=2500))
    draws = weight_and_bias(post.sample(20_000))
    torch.testing.assert_close(draws.mean(0), MEAN, atol=0.04, rtol=0)
    torch.testing.assert_close(post.covariance(), COVARIANCE, atol=0.008, rtol=0)
    torch.testing.assert_close(draws.T.cov(), post.covariance(), atol=0.002, rtol=0)
    found = dist.MultivariateNormal(post.layout.flatten(post.marginals.loc), post.covariance())
    prior = dist.MultivariateNormal(0 * MEAN, torch.eye(2).double())
    assert post.kl_divergence() == pytest.approx(kl_divergence(found, prior).item())
    assert post.record.num_parameters == (5 if guide == "full" else 6)


@pytest.mark.parametrize("first", [pb.Frozen(), pb.RankOne()])
@pytest.mark.parametrize("guide", GUIDES)
def test_every_guide_saves_and_loads(guide, first, tmp_path):
    model = pb.BNN(small_net(), {"0": first, "2": pb.LowRank(1)}, likelihood=pb.Gaussian())
    x, y = regression()
    post = pb.fit(model, (x, y), pb.VI(guide=guide, epochs=5, kl_weight=0.5))
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", small_net())
    assert summary(loaded.predict(x)).equal(summary(post.predict(x)))
    torch.testing.assert_close(loaded.start(0), post.start(0))
    assert "The KL term had weight 0.5." in repr(loaded)
    if first == pb.Frozen():
        assert loaded.kl_divergence() == post.kl_divergence()


def test_annealing_rises_to_the_kl_weight(monkeypatch):
    weights, gradient = [], MeanFieldELBO.gradient
    monkeypatch.setattr(
        MeanFieldELBO, "gradient", lambda self, w, t: weights.append(w) or gradient(self, w, t)
    )
    pb.fit(linear_model(), (X, Y), pb.VI(epochs=8, kl_weight=2.0, anneal=0.5))
    assert weights == [0.5, 1, 1.5, 2, 2, 2, 2, 2]


def test_a_traced_guide_weighs_the_kl_too():
    method = pb.VI(guide=AutoNormal, epochs=120, lr=0.3, kl_weight=30.0, anneal=0.2)
    draws = weight_and_bias(pb.fit(linear_model(), (X, Y), method).sample(400))
    design = torch.cat([X, torch.ones_like(X)], 1)
    mean = torch.linalg.solve(design.T @ design + 30 * 0.25 * torch.eye(2), design.T @ Y)
    torch.testing.assert_close(draws.mean(0), mean, atol=0.25, rtol=0)


@pytest.mark.parametrize("guide", ["mean_field", partial(AutoNormal, init_scale=0.01)])
def test_early_stopping_keeps_the_best_state(guide):
    """The slope passes the held-out rows' 1 on its way from 0 to the training rows' 4."""
    net, x = nn.Linear(1, 1, bias=False), torch.linspace(-1, 1, 20)[:, None]
    nn.init.zeros_(net.weight)
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(0.1))
    method = pb.VI(guide=guide, epochs=200, lr=0.1, patience=3)
    post = pb.fit(model, (x, 4 * x), method, valid=(x, x))
    assert post.sample(100)["weight"].mean() == pytest.approx(1, abs=0.2)
    assert post.record.gradient_steps < 20
    assert "best on 20 held-out rows" in repr(post)
    late = pb.VI(guide=guide, epochs=40, lr=0.5, anneal=0.5)
    post = pb.fit(model, (x, 4 * x), late, valid=(x, x))
    assert post.sample(100)["weight"].mean() > 2 and post.record.gradient_steps == 40


def test_a_stopped_fit_goes_on_with_its_noise_and_its_best_state(tmp_path, monkeypatch):
    for wait in ("_SHORTEST_WAIT", "_LONGEST_WAIT"):
        monkeypatch.setattr(f"pyrobnn.inference.runtime.checkpoints.folder.{wait}", 0.0)
    monkeypatch.setattr("pyrobnn.inference.runtime.checkpoints.folder._WRITING_SHARE", 1e9)
    model, (x, y) = pb.BNN(small_net(), pb.LowRank(1), likelihood=pb.Gaussian()), regression()
    method = pb.VI(guide="low_rank", epochs=3, batch_size=10, anneal=0.5)
    run, calls = partial(pb.fit, model, (x, y), method, valid=(x, -y)), []
    whole, gradient = run(), CorrelatedELBO.gradient

    def fused(self, kl_weight, warmth):
        calls.append(kl_weight)
        if len(calls) == 8:
            raise TimeoutError
        return gradient(self, kl_weight, warmth)

    monkeypatch.setattr(CorrelatedELBO, "gradient", fused)
    with pytest.raises(TimeoutError):
        run(checkpoint=tmp_path)
    assert summary(run(checkpoint=tmp_path).predict(x)).equal(summary(whole.predict(x)))
    assert len(calls) == 10 and "after epoch 2," in repr(whole)


def test_the_singular_guide_trains_under_plain_svi():
    x = torch.randn(60, 6)
    y = torch.outer(x.sum(1), torch.linspace(-0.5, 0.5, 5)) + 0.1 * torch.randn(60, 5)
    model = pb.BNN(nn.Linear(6, 5), pb.LowRank(1), likelihood=pb.Gaussian())
    guide, other = AutoSingular(model), AutoSingular(model, init_scale=0.5)
    other(x, y)
    before = other.median()
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.06}), Trace_ELBO())
    for _ in range(60):
        svi.step(x, y)
    outputs = Predictive(model, guide=guide, num_samples=10, parallel=True)(x)["output"]
    assert (outputs.mean(0).squeeze() - y).square().mean().sqrt() < 0.25 * y.std()
    torch.testing.assert_close(other.median(), before)
    with pytest.raises(pb.DataError, match="targets"):
        AutoSingular(model)(x)


def test_the_singular_guide_leaves_the_saddle_of_a_hand_written_model():
    table = torch.outer(torch.linspace(-2, 2, 6), torch.linspace(1, 2, 5))

    def model():
        with pyro.plate("rows", 6):
            a = pyro.sample("a", dist.Normal(0, 1))
        b = pyro.sample("b", dist.Normal(0, 1).expand([5]).to_event(1))
        noise = pyro.sample("noise", dist.Uniform(0.05, 0.2))
        pyro.sample("table", dist.Normal(torch.outer(a, b), noise).to_event(2), obs=table)

    guide = AutoSingular(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(120):
        svi.step()
    found = guide.median()
    assert (torch.outer(found["a"], found["b"]) - table).norm() < 0.15 * table.norm()


def test_the_named_method_is_the_singular_guide():
    assert NAMED_METHODS["low-rank-vi"] == pb.VI(guide=AutoSingular) == pb.VI(guide="singular")
    model = pb.BNN(nn.Linear(3, 1), pb.LowRank(), likelihood=pb.Gaussian())
    record = pb.fit(model, regression(), pb.VI(guide="singular", epochs=1)).record
    assert record.method == "low-rank-vi" and "kept every layer dense" in record.notes[-1]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"guide": "lowrank"}, pb.SettingError, "'low_rank'"),
        ({"rank": 3}, pb.SettingError, r"LowRank\(rank\)"),
        ({"anneal": 20}, pb.SettingError, "share of the steps"),
        ({"patience": 3}, pb.SettingError, "valid="),
        ({"guide": "singular"}, pb.IncompatibleError, "needs a LowRank prior"),
        ({"guide": "full"}, pb.IncompatibleError, "guide='low_rank'"),
    ],
)
def test_bad_settings(settings, error, message):
    model = pb.BNN(pb.MLP(3, 1, hidden=[200_000]), likelihood=pb.Gaussian())
    with pytest.raises(error, match=message):
        pb.fit(model, regression(), pb.VI(**settings))


def test_a_projected_fit_that_diverges_says_so():
    model = pb.BNN(small_net(), pb.LowRank(1, max_norm=1.0), likelihood=pb.Gaussian())
    with pytest.raises(pb.DivergenceError):
        pb.fit(model, regression(), pb.VI(epochs=120, lr=1e4))


@pytest.mark.cuda
@pytest.mark.parametrize("guide", GUIDES)
def test_on_cuda(guide):
    prior = {"0": pb.LowRank(2, entries=pb.ScaleMixture(), max_norm=5.0), "*": pb.Isotropic()}
    model, data = pb.BNN(small_net(), prior, likelihood=pb.Gaussian()), regression()
    post = pb.fit(model, data, pb.VI(guide=guide, epochs=5), valid=data, device="cuda")
    assert post.predict(data[0]).std.isfinite().all() and post.kl_divergence() > 0


@pytest.mark.parametrize("guide", ["mean_field", "full"])
def test_a_temperature_scales_the_variances_and_leaves_the_means(guide):
    post = pb.fit(linear_model(), (X, Y), pb.VI(guide=guide, temperature=0.25, epochs=1500))
    draws = weight_and_bias(post.sample(4000))
    variances = COVARIANCE.diagonal() if guide == "full" else 1 / COVARIANCE.inverse().diagonal()
    torch.testing.assert_close(draws.var(0), 0.25 * variances, rtol=0.15, atol=0)
    assert ((draws.mean(0) - MEAN).abs() < 0.2 * variances.sqrt()).all()


def test_the_width_forgets_its_start_at_a_rate_that_suits_a_large_network():
    model = pb.BNN(pb.MLP(3, 1, hidden=[20, 20]), pb.LowRank(4), likelihood=pb.Gaussian(0.3))
    x = torch.randn(100, 3)
    methods = (pb.VI(guide="singular", lr=1e-3, epochs=1000, init_scale=s) for s in (1e-3, 1e-2))
    posts = (pb.fit(model, (x, x[:, 0].sin()), method) for method in methods)
    narrow, wide = (post.predict(x).epistemic_std.mean().item() for post in posts)
    assert narrow == pytest.approx(wide, rel=0.2)


@pytest.mark.parametrize(
    ("prior", "settings", "expected"),
    [
        (pb.Isotropic(), {}, 30 / (501 - 100)),
        (pb.Isotropic(0.5), {}, 1),
        (pb.Isotropic(), {"kl_weight": 0.5}, 1),
        (pb.Isotropic(), {"temperature": 2}, 2),
    ],
)
def test_only_a_large_network_with_nothing_given_is_cooled(prior, settings, expected):
    model, x = (
        pb.BNN(pb.MLP(3, 1, hidden=[100]), prior, likelihood=pb.Gaussian(1)),
        torch.randn(30, 3),
    )
    post = pb.fit(model, (x, x[:, 0]), pb.VI(epochs=2, **settings))
    assert post.record.settings["temperature"] == pytest.approx(expected)


def test_a_run_starts_cold_so_that_the_means_learn_first(monkeypatch):
    widths, gradient = [], MeanFieldELBO.gradient

    def watched(elbo, *weights):
        widths.append(float(elbo.log_scale.exp().mean()))
        return gradient(elbo, *weights)

    monkeypatch.setattr(MeanFieldELBO, "gradient", watched)
    pb.fit(linear_model(), (X, Y), pb.VI(epochs=1000, init_scale=0.5))
    assert widths[120] < 0.5 * widths[-1]
