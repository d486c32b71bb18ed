"""Posteriors as priors, against dense float64 algebra."""

import functools

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import pyrobnn as pb
from tests import problems
from tests.gaussians import Wide, conjugate, linear_rows, posterior_of, prior_of

TRAINING = pb.MAP(epochs=15)


def fit(net, prior, data, method, likelihood=None, **options):
    model = pb.BNN(net, prior, likelihood=likelihood or pb.Gaussian(0.5))
    return pb.fit(model, data, method, progress=False, **options)


def laplace(structure, **settings):
    return pb.Laplace(structure=structure, training=TRAINING, **settings)


def source(structure="kron", outputs=3):
    data = problems.classification(40, 3)
    net = problems.small_net(outputs).double()
    method = pb.VI(epochs=15) if structure == "vi" else laplace(structure)
    return fit(net, pb.Isotropic(0.7), data, method, pb.Categorical()), net, data


def test_fitting_two_halves_in_turn_equals_fitting_the_whole(tmp_path):
    x, y = linear_rows(24)
    net, method = Wide().double(), pb.Laplace(structure="full")
    fit(net, pb.Isotropic(0.8), (x[:12], y[:12]), method).save(tmp_path / "first")
    prior = pb.load(tmp_path / "first", net).as_prior()
    assert (prior.temperature, prior.kl_error) == (1.0, 0.0)
    second = fit(net, prior, (x[12:], y[12:]), method)

    start = MultivariateNormal(x.new_zeros(10), 0.64 * torch.eye(10, dtype=x.dtype))
    whole, evidence = conjugate(net, start, x, y)
    found = posterior_of(second)
    torch.testing.assert_close(found.mean, whole.mean, atol=1e-6, rtol=0)
    torch.testing.assert_close(found.covariance_matrix, whole.covariance_matrix)
    first_evidence = conjugate(net, start, x[:12], y[:12])[1]
    assert second.log_evidence == pytest.approx(evidence - first_evidence, abs=1e-5)


@pytest.mark.parametrize("structure", ["kron", "full", "lowrank"])
def test_a_kronecker_prior_gives_the_conjugate_posterior(structure):
    x, y = linear_rows(9)
    net = nn.Linear(3, 2).double()
    left, right = (torch.eye(n) + 0.3 * torch.randn(n, n) for n in (2, 4))
    prior = pb.MatrixNormal(torch.randn(2, 4), torch.rand(1, 4) + 0.5, left, right)
    root = torch.kron(left.double(), right.double() * prior.scale)
    order = torch.tensor([0, 1, 2, 4, 5, 6, 3, 7])  # weights first, then biases
    start = MultivariateNormal(prior.mean.double().flatten()[order], root[order] @ root[order].T)
    exact, evidence = conjugate(net, start, x, y)
    if pretrained := structure != "kron":  # one search for the mode is enough
        nn.utils.vector_to_parameters(exact.mean, net.parameters())
    post = fit(net, prior, (x, y), pb.Laplace(structure=structure), pretrained=pretrained)
    assert kl_divergence(posterior_of(post), exact) < 1e-8
    assert post.log_evidence == pytest.approx(evidence, abs=1e-6)
    assert post.kl_divergence() == pytest.approx(float(kl_divergence(exact, start)), rel=1e-5)


@pytest.mark.parametrize("second", ["kron", "diag", "full", "vi"])
@pytest.mark.parametrize("first", ["kron", "diag", "full"])
def test_each_link_of_a_chain_is_off_by_the_error_that_it_reports(first, second):
    post, net, data = source(first)
    method = pb.VI(epochs=15) if second == "vi" else laplace(second, temperature=0.7)
    for link in (post, fit(net, post.as_prior(0.5), data, method, pb.Categorical())):
        prior = link.as_prior(0.3)
        found = prior_of(pb.BNN(net, prior, likelihood=pb.Categorical()))
        error = float(kl_divergence(found, posterior_of(link, 0.3)))
        assert prior.kl_error == pytest.approx(error, abs=1e-7)
        factored = link.record.settings.get("structure") == "kron" and first == "kron"
        assert (error > 1e-3) == factored


@pytest.mark.parametrize("first", ["kron", "diag", "full"])
@pytest.mark.parametrize("second", ["kron", "diag", "full"])
def test_linearised_predictions_under_a_learned_prior_match_dense_algebra(first, second):
    post, net, (x, y) = source(first)
    post = fit(net, post.as_prior(1), (x, y), laplace(second), pb.Categorical())
    weights, x = post.model.network.weights, x[:4].double()
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(net, w, x))(weights)
    jacobian = torch.cat([part.reshape(12, -1) for part in parts.values()], 1)
    expected = jacobian @ posterior_of(post).covariance_matrix @ jacobian.T
    torch.testing.assert_close(post.joint(x)[1], expected)
    own = post.covariance.output_moments(post.linearization, x)[1]
    torch.testing.assert_close(own[1], expected[3:6, 3:6])


@pytest.mark.parametrize("structure", ["kron", "full"])
def test_a_new_head_is_isotropic_and_the_rest_keep_their_marginal(structure):
    post, net, _ = source(structure)
    whole = prior_of(pb.BNN(net, post.as_prior(1), likelihood=pb.Categorical()))
    wider = problems.small_net(4).double()
    for target, prior in ((wider, post.as_prior(1)), (net, post.as_prior(1, fresh_head=True))):
        model = pb.BNN(target, prior, likelihood=pb.Categorical())
        assert list(model.plan.values())[-1] == pb.Isotropic()
        found = prior_of(model).covariance_matrix
        torch.testing.assert_close(found[:20, :20], whole.covariance_matrix[:20, :20])
        assert not found[:20, 20:].any()
    with pytest.raises(pb.IncompatibleError, match="Only the last layer may change"):
        pb.BNN(problems.small_net(3, inputs=4), post.as_prior(), likelihood=pb.Categorical())


@pytest.mark.filterwarnings("ignore:The members ended as one network")
@pytest.mark.parametrize("name", ["map", "laplace", "diffusion", "sghmc", "nuts", "vi", "ensemble"])
def test_every_method_starts_at_the_mean_keeps_the_prior_and_saves_it(name, tmp_path):
    post, net, data = source("full" if name in ("map", "diffusion") else "kron")
    prior = post.as_prior(1e-6)
    fitted = fit(problems.small_net(3), prior, data, problems.QUICK[name], pb.Categorical())
    assert list(fitted.model.plan.values()) == [prior["0.weight"], prior["2.weight"]]
    for key, value in fitted.weights(2)[1].items():
        assert (value - post.start(0)[key]).abs().max() < 0.03
    fitted.save(tmp_path / "post")
    loaded = pb.load(tmp_path / "post", net.float())
    assert loaded.predict(data[0]).probs.equal(fitted.predict(data[0]).probs)


def test_a_diffusion_step_under_a_learned_prior_is_a_draw_from_the_conjugate_posterior():
    x, y = linear_rows(12)
    net = Wide().double()
    prior = fit(net, pb.Isotropic(), (x[:4], y[:4]), laplace("kron")).as_prior(1)
    method = pb.LaplaceDiffusion(
        num_steps=1, num_samples=80, walk="full", training=pb.MAP(epochs=150, lr=0.1)
    )
    post = fit(net, prior, (x[4:], y[4:]), method)
    exact = conjugate(net, prior_of(post.model), x[4:], y[4:])[0]
    drawn = torch.stack([torch.cat([w.flatten() for w in d.values()]) for d in post.weights(80)])
    white = torch.linalg.solve(exact.scale_tril, (drawn - exact.mean).T)
    assert white.mean(1).abs().max() < 0.4
    assert (white.cov() - torch.eye(10)).abs().max() < 0.45


def test_weights_that_were_not_random_come_along_frozen_with_their_buffers():
    def make():
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))

    data = problems.classification()
    post = fit(make(), pb.LastLayer(), data, laplace("kron"), pb.Categorical())
    for prior in (post.as_prior(), pb.centered_prior(post, 0.1)):
        after = fit(make(), prior, data, TRAINING, pb.Categorical()).start(0)
        for name, value in post.start(0).items():
            assert after[name].equal(value) == (not name.startswith("3."))


def test_the_fitting_temperature_makes_sampled_networks_fit():
    data, net = problems.classification(60), pb.MLP(3, 3, hidden=(30, 30))
    post = fit(
        net, pb.Isotropic(1.0), data, pb.Laplace(training=pb.MAP(epochs=150)), pb.Categorical()
    )
    cold = post.record.fitting_temperature

    @functools.cache
    def accuracy(temperature):
        model = pb.BNN(net, post.as_prior(temperature), likelihood=pb.Categorical())
        return torch.stack([model(data[0]) == data[1] for _ in range(30)]).float().mean()

    assert cold < 0.5
    assert accuracy(cold) > 0.8 > accuracy(1) + 0.1
    assert accuracy(cold / 100) > accuracy(cold) + 0.02


def test_a_centred_prior_is_isotropic_around_its_source():
    net = problems.small_net().double()
    found = prior_of(pb.BNN(net, pb.centered_prior(net, 0.2), likelihood=pb.Gaussian()))
    torch.testing.assert_close(found.mean, nn.utils.parameters_to_vector(net.parameters()))
    torch.testing.assert_close(found.covariance_matrix, 0.04 * torch.eye(26).double())


def test_what_cannot_be_a_prior_is_refused():
    post, net, data = source("full")
    cases = [
        (pb.Isotropic(), TRAINING, "centered_prior"),
        (pb.Isotropic(), laplace("lowrank"), "structure='kron'"),
        (pb.Hierarchical(), pb.VI(epochs=2), "not Gaussian"),
    ]
    for prior, method, text in cases:
        with pytest.raises(pb.IncompatibleError, match=text):
            fit(net, prior, data, method, pb.Categorical()).as_prior()
    with pytest.raises(pb.SettingError, match="positive"):
        post.as_prior(0)
    broken = post.as_prior() | dict.fromkeys(["0.weight", "0.bias"], pb.Isotropic())
    with pytest.raises(pb.IncompatibleError, match="ties its layers together"):
        fit(net, broken, data, TRAINING, pb.Categorical())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((torch.zeros(3),), "must be the matrix"),
        ((torch.zeros(2, 3), 0.0), "positive"),
        ((torch.zeros(2, 3), torch.ones(3)), "must have the shape"),
        ((torch.zeros(2, 3), 1.0, torch.eye(3)), r"left=...\) must have"),
        ((torch.full((2, 3), torch.nan),), "finite"),
    ],
)
def test_a_matrix_normal_checks_its_arguments(arguments, text):
    with pytest.raises(pb.SettingError, match=text):
        pb.MatrixNormal(*arguments)


class Tokens(nn.Module):
    """An embedding, a convolution, a norm layer and a dense head."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(5, 2), nn.Conv1d(2, 3, 2)
        self.norm, self.head = nn.LayerNorm(3), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.norm(self.conv(self.table(x).mT).mean(-1)))


@pytest.mark.parametrize("first", ["kron", "diag"])
def test_every_kind_of_block_is_carried_and_whitened(first):
    net, x, y = Tokens().double(), torch.randint(5, (12, 3)), torch.randint(2, (12,))

    def after(prior, structure):
        return fit(net, prior, (x, y), laplace(structure), pb.Categorical(), pretrained=True)

    prior = after(pb.Isotropic(0.5), first).as_prior(1)
    full, second = after(prior, "full"), after(prior, "kron")
    plain = after(pb.Isotropic(1.0), "full").curvature.matrix
    expected = plain + prior_of(full.model).precision_matrix
    torch.testing.assert_close(posterior_of(full).precision_matrix, expected)
    torch.testing.assert_close(
        after(prior, "diag").covariance.variances().reciprocal(),
        full.covariance.multiply(torch.eye(len(plain))).inverse().diagonal(),
    )
    again = second.as_prior(1)
    found = prior_of(pb.BNN(net, again, likelihood=pb.Categorical()))
    error = float(kl_divergence(found, posterior_of(second)))
    assert again.kl_error == pytest.approx(error, abs=1e-7)


def test_later_tasks_are_learned_at_the_default_temperature():
    net, prior = pb.MLP(1, 1, hidden=[16, 16], activation="tanh"), pb.Isotropic()
    tasks = [start + 2 * torch.rand(160, 1) for start in (-3, -1, 1)]
    method = pb.Laplace(structure="kron", training=pb.MAP(epochs=500))

    def error(post, x):
        return (post.predict(x[80:]).mean - (2 * x[80:]).sin()).square().mean().sqrt()

    for x in tasks:
        data = x[:80], (2 * x[:80]).sin() + 0.1 * torch.randn(80, 1)
        post = pb.fit(pb.BNN(net, prior, likelihood=pb.Gaussian()), data, method)
        prior = post.as_prior()
        assert error(post, x) < 0.1


def test_earlier_tasks_are_kept_at_the_default_temperature():
    net, prior, tests = pb.MLP(24, 4, hidden=[32]), pb.Isotropic(), []
    method = pb.Laplace(structure="kron", training=pb.MAP(epochs=150))
    for _ in range(3):
        y = torch.arange(400) % 4
        x = torch.randn(4, 24)[y] + torch.randn(400, 24)
        post = pb.fit(pb.BNN(net, prior, likelihood=pb.Categorical()), (x[:200], y[:200]), method)
        prior = post.as_prior()
        tests.append((x[200:], y[200:]))
    for x, y in tests:
        assert (post.predict(x).probs.argmax(1) == y).float().mean() > 0.85
