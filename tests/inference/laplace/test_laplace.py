import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn

import pyrobnn as pb
from pyrobnn.inference import AutoLaplace
from tests.problems import (
    COVARIANCE,
    DESIGN,
    MEAN,
    X,
    Y,
    classification,
    linear_model,
    regression,
    small_net,
    weight_and_bias,
)


def jacobian(net, x):
    """(rows, outputs, weights), row by row with plain autograd."""
    net = net.eval()
    rows = [
        [
            torch.cat(
                [
                    g.flatten()
                    for g in torch.autograd.grad(entry, list(net.parameters()), retain_graph=True)
                ]
            )
            for entry in net(row[None]).flatten()
        ]
        for row in x
    ]
    return torch.stack([torch.stack(row) for row in rows])


def post_hoc(net, data, method, prior=None, likelihood=None, **options):
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood or pb.Gaussian())
    return pb.fit(model, data, method, pretrained=True, **options)


@pytest.mark.parametrize("structure", ["auto", "full", "kron", "lowrank"])
def test_the_linear_model_matches_its_closed_form(structure):
    post = pb.fit(linear_model(), (X, Y), pb.Laplace(structure=structure))
    assert weight_and_bias(post.start(0))[0].tolist() == pytest.approx(
        [1.540166, 0.686981], abs=1e-6
    )
    assert torch.allclose(post.covariance.multiply(torch.eye(2).double()), COVARIANCE, atol=1e-9)
    assert post.log_evidence == pytest.approx(-5.720181, abs=1e-6)
    prediction = post.predict([[3.0]])
    assert prediction.mean.item() == pytest.approx(5.307479, abs=1e-6)
    assert prediction.epistemic_std.item() ** 2 == pytest.approx(0.360111, abs=1e-6)
    assert prediction.std.item() ** 2 == pytest.approx(0.610111, abs=1e-6)
    assert torch.allclose(weight_and_bias(post.sample(20_000)).T.cov(), COVARIANCE, atol=0.003)


def test_the_two_temperatures_are_different_knobs():
    gram, eye = DESIGN.T @ DESIGN / 0.25, torch.eye(2).double()
    post = pb.fit(linear_model(), (X, Y), pb.Laplace(temperature=0.5, likelihood_temperature=4.0))
    covariance = torch.linalg.inv(gram / 4 + eye)
    assert torch.allclose(post.covariance.multiply(eye), 0.5 * covariance)
    assert torch.allclose(weight_and_bias(post.start(0))[0], covariance @ DESIGN.T @ Y, atol=1e-6)


def test_tuning_finds_the_maximum_of_the_exact_evidence():
    x = torch.randn(200, 8).double()
    y = x @ (0.3 * torch.randn(8).double()) + 0.5 * torch.randn(200).double()
    post = pb.fit(
        pb.BNN(nn.Linear(8, 1, bias=False).double(), likelihood=pb.Gaussian()), (x, y), pb.Laplace()
    )
    scale, (noise,) = (
        post.record.learned["prior_scale"]["weight"],
        post.record.learned["noise_scale"],
    )

    def evidence(scale, noise):
        covariance = scale**2 * x @ x.T + noise**2 * torch.eye(200)
        return dist.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y).item()

    assert post.log_evidence == pytest.approx(evidence(scale, noise), abs=1e-5)
    nearby = [
        (scale * 1.02, noise),
        (scale / 1.02, noise),
        (scale, noise * 1.01),
        (scale, noise / 1.01),
    ]
    assert max(evidence(*pair) for pair in nearby) < post.log_evidence


def test_given_numbers_are_never_retuned_and_shared_tuning_gives_one_scale():
    prior = {"0": pb.Isotropic(0.7), "*": pb.Isotropic()}
    post = post_hoc(small_net(), regression(), pb.Laplace(), prior, pb.Gaussian(0.4))
    first, second = post.model.plan.values()
    assert first == pb.Isotropic(0.7)
    assert post.record.learned == {"prior_scale": {"2": second.scale}}
    assert torch.allclose(post.predict(regression()[0]).aleatoric_std, torch.tensor(0.4))
    assert (
        len(set(post_hoc(small_net(), regression(), pb.Laplace(tune="shared")).model.plan.values()))
        == 1
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 6, batch_first=True), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1)
    return nn.Sequential(nn.Linear(3, 4), encoder, nn.Flatten(), nn.Linear(16, 1))


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize(
    "make", [lambda: nn.Sequential(nn.Flatten(), small_net(2, 12)), Recurrent, transformer]
)
def test_networks_match_dense_algebra(make, structure):
    net, x, new = (
        make().double().eval(),
        torch.randn(9, 4, 3).double(),
        torch.randn(3, 4, 3).double(),
    )
    post = post_hoc(
        net,
        (x, net(x).detach()),
        pb.Laplace(structure=structure),
        pb.Isotropic(0.5),
        pb.Gaussian(0.2),
    )
    train, test = jacobian(net, x).flatten(0, 1), jacobian(net, new).flatten(0, 1)
    ggn = train.T @ train / 0.04
    ggn = ggn if structure == "full" else ggn.diag().diag()
    expected = test @ torch.linalg.solve(ggn + 4 * torch.eye(len(ggn)), test.T)
    assert torch.allclose(post.predict(new).epistemic_std.flatten() ** 2, expected.diag())
    assert torch.allclose(post.joint(new)[1], expected)
    draws = post.sample_functions(new, 1500).flatten(1)
    assert (draws.T.cov() - expected).abs().max() < 0.15 * expected.diag().max()


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("link", ["probit", "bridge", "normalized_bridge"])
def test_predictions_and_evidence_match_laplace_torch(structure, link):
    laplace = pytest.importorskip("laplace")
    net, (x, y) = small_net(3).double(), classification()
    x = x.double()
    peer = laplace.Laplace(net, "classification", "all", structure, prior_precision=4.0)
    peer.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 16))
    post = post_hoc(
        net, (x, y), pb.Laplace(structure=structure, link=link), pb.Isotropic(0.5), pb.Categorical()
    )
    expected = peer(x, link_approx={"normalized_bridge": "bridge_norm"}.get(link, link))
    assert torch.allclose(post.predict(x).probs, expected, atol=1e-6)
    assert post.log_evidence == pytest.approx(peer.log_marginal_likelihood().item(), abs=1e-5)


def test_two_classes_agree_with_one_logit():
    x, y = classification(classes=2)
    two, one = nn.Linear(3, 2), nn.Linear(3, 1)
    one.load_state_dict({name: value[1:] - value[:1] for name, value in two.state_dict().items()})
    # The difference of two N(0, 1) weights is N(0, 2).
    pair = post_hoc(two, (x, y), pb.Laplace(), pb.Isotropic(1.0), pb.Categorical()).predict(3 * x)
    single = post_hoc(one, (x, y), pb.Laplace(), pb.Isotropic(2**0.5), pb.Bernoulli()).predict(
        3 * x
    )
    assert torch.allclose(pair.probs, single.probs, atol=1e-5)
    assert torch.allclose(pair.mutual_information, single.mutual_information, atol=1e-5)


def test_logit_scale_multiplies_the_logits():
    net, (x, y) = small_net(3), classification()
    post = post_hoc(
        net, (x, y), pb.Laplace(logit_scale=3.0, temperature=1e-12), likelihood=pb.Categorical()
    )
    assert torch.allclose(post.predict(x).probs, (3 * net(x)).softmax(1), atol=1e-4)


@pytest.mark.parametrize("likelihood", [pb.Gaussian(), pb.Bernoulli()])
@pytest.mark.parametrize("structure", ["full", "kron"])
def test_predictions_have_gradients_with_respect_to_inputs(structure, likelihood):
    post = post_hoc(
        small_net().double(),
        classification(classes=2),
        pb.Laplace(structure=structure),
        None,
        likelihood,
    )

    def acquisition(x):
        prediction = post.predict(x, num_samples=16)
        own = (
            prediction.interval(0.9)[1]
            if post.task == "regression"
            else prediction.mutual_information
        )
        return own + post.sample_functions(x, 2).sum()

    assert torch.autograd.gradcheck(
        acquisition, torch.randn(2, 3).double().requires_grad_(), fast_mode=True
    )


def test_shapes_with_and_without_a_last_axis_give_one_result():
    net, (x, y), results = small_net(), regression(), []
    for module in (net, nn.Sequential(*net, nn.Flatten(0))):
        for targets in (y, y[:, None]):
            post = post_hoc(module, (x, targets), pb.Laplace())
            assert post.predict(x).std.shape == targets.shape
            results.append(
                torch.cat([post.predict(x).std.flatten(), torch.tensor([post.log_evidence])])
            )
    assert all(torch.allclose(result, results[0]) for result in results)
    with pytest.raises(pb.DataError, match=r"\(N, 1\).*\(N, 2\)"):
        post_hoc(net, regression(outputs=2), pb.Laplace())


@pytest.mark.parametrize("noise", [0.1, 10.0, (0.1, 10.0)])
def test_defaults_find_the_noise_of_a_linear_model(noise):
    noise, x = torch.tensor(noise).reshape(-1), torch.randn(4500, 3)
    y = x @ torch.tensor([[1.0], [-2.0], [0.5]]) + 0.3 + noise * torch.randn(4500, len(noise))
    post = pb.fit(
        pb.BNN(nn.Linear(3, len(noise)), likelihood=pb.Gaussian()), (x[:500], y[:500]), pb.Laplace()
    )
    prediction = post.predict(x[500:])
    low, high = prediction.interval(0.9)
    assert torch.allclose(prediction.aleatoric_std[0], noise, rtol=0.15)
    assert (((low < y[500:]) & (y[500:] < high)).float().mean(0) - 0.9).abs().max() < 0.04


def sine():
    x = torch.linspace(-2, 2, 200)[:, None]
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    return pb.BNN(net, likelihood=pb.Gaussian()), (x, (2 * x).sin() + 0.1 * torch.randn(200, 1))


def test_defaults_on_a_sine_grow_uncertain_away_from_the_data_where_sampled_networks_underfit():
    model, data = sine()
    post = pb.fit(model, data, pb.Laplace())
    prediction = post.predict([[0.0], [6.0]])
    assert 0.07 < prediction.aleatoric_std[0] < 0.14
    assert prediction.epistemic_std[1] > 3 * prediction.epistemic_std[0]
    with pytest.warns(pb.PyroBNNWarning, match="underfit.*LaplaceDiffusion"):
        pb.fit(post.model, data, pb.Laplace(predictive="sampled"), pretrained=True)


def test_weights_that_the_data_cannot_inform_keep_the_priors_variance():
    net, (x, y) = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 1)), regression()
    net[0].bias.data[0], x = -100, torch.cat([x, x[:, :1]], 1)
    post = post_hoc(net, (x, y), pb.Laplace(), pb.Isotropic(2.0))
    weights = post.sample(4000)["0.weight"]
    assert post.predict(x).std.isfinite().all()
    assert weights[:, 0].std(0).tolist() == pytest.approx([2.0] * 4, rel=0.06)
    assert ((weights[:, 1:, 0] - weights[:, 1:, 3]).std(0) / 2**0.5).tolist() == pytest.approx(
        [2.0] * 4, rel=0.06
    )


def test_kronecker_names_its_diagonal_blocks_and_leaves_the_buffers_alone():
    layers = (
        nn.Conv2d(1, 3, 3),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(48, 3),
    )
    net, x, y = nn.Sequential(*layers), torch.randn(20, 1, 6, 6), torch.randint(3, (20,))
    method = pb.Laplace(structure="kron", training=pb.MAP(epochs=5))
    post = pb.fit(pb.BNN(net, likelihood=pb.Categorical()), (x, y), method)
    assert "got a diagonal: 1, 1.bias." in " ".join(post.record.notes)
    assert not net[1].running_mean.any()
    assert net.training
    assert post.weights(1)[0]["1.running_mean"].any()
    assert torch.allclose(post.predict(x[:3]).probs, post.predict(x).probs[:3], atol=1e-5)


@pytest.mark.parametrize("side", [3, 16])
def test_per_pixel_classes(side):
    net, x, y = (
        nn.Conv2d(1, 5, 3, padding=1),
        torch.randn(8, 1, side, side),
        torch.randint(5, (8, side, side)),
    )
    post = post_hoc(
        net, (x, y), pb.Laplace(link="mc", temperature=1e-10), likelihood=pb.Categorical()
    )
    prediction = post.predict(x)
    assert torch.allclose(prediction.probs, net(x).softmax(1), atol=1e-4)
    expected = nn.functional.cross_entropy(net(x), y, reduction="none").sum((1, 2))
    assert torch.allclose(-prediction.log_prob(y), expected, rtol=1e-4)


def test_validation_rows_repair_a_noise_that_training_rows_understate():
    net, x = nn.Linear(3, 1), torch.randn(1200, 3)
    y = (
        net(x).detach()
        + torch.randn(1200, 1) * torch.where(torch.arange(1200) < 200, 0.1, 0.5)[:, None]
    )
    post = post_hoc(net, (x[:200], y[:200]), pb.Laplace(), valid=(x[200:], y[200:]))
    assert post.predict(x).std.mean() == pytest.approx(0.5, rel=0.08)


def test_what_cannot_fit_in_memory_is_refused_at_once():
    model = pb.BNN(pb.MLP(1000, 1, hidden=[1000]), pb.Isotropic(), likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match=r"GB.*structure='kron'"):
        pb.fit(model, (torch.randn(4, 1000), torch.randn(4)), pb.Laplace(structure="full"))


def hand_written(x, y=None):
    zero = torch.zeros((), dtype=torch.float64)
    weight, bias = (pyro.sample(name, dist.Normal(zero, 1.0)) for name in ("weight", "bias"))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(weight * x[:, 0] + bias, 0.5), obs=y)


@pytest.mark.parametrize("make", [lambda: hand_written, linear_model])
def test_the_guide_runs_under_plain_svi_and_predictive(make):
    model = make()
    with pyro.get_param_store().scope():
        guide, other = AutoLaplace(model), AutoLaplace(model)
        other(X, Y)
        before = other.loc.detach().clone()
        svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.04}), Trace_ELBO())
        for _ in range(40):
            svi.step(X, Y)
        guide = guide.laplace_approximation(X, Y)
        assert other.loc.equal(before)
        assert torch.allclose(guide.get_posterior().mean, MEAN, atol=1e-6)
        assert torch.allclose(guide.get_posterior().variance, COVARIANCE.diag())
        draws = Predictive(
            model, guide=guide, num_samples=2000, parallel=True, return_sites=["weight", "bias"]
        )(X)
    assert torch.allclose(weight_and_bias(draws).T.cov(), COVARIANCE, atol=0.008)


def test_on_a_hand_written_network_the_guide_uses_the_gauss_newton_matrix():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(2).double(), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(w[0] * (w[1] * x[:, 0]).tanh(), 0.5).to_event(1), obs=y)

    with pyro.get_param_store().scope():
        gaussian = AutoLaplace(model).laplace_approximation(X, Y).get_posterior()
    rows = torch.autograd.functional.jacobian(
        lambda w: w[0] * (w[1] * X[:, 0]).tanh(), gaussian.mean
    )
    assert torch.allclose(gaussian.precision_matrix, rows.T @ rows / 0.25 + torch.eye(2))


def test_the_curvature_is_not_scaled_where_the_expansion_is_exact():
    x = torch.randn(600, 2)
    y = torch.bernoulli((0.5 * x[:, 0]).sigmoid())
    post = pb.fit(pb.BNN(nn.Linear(2, 1), likelihood=pb.Bernoulli()), (x, y), pb.Laplace())
    assert post.record.learned.get("curvature_factor", 1) == pytest.approx(1, abs=0.05)
    assert post.record.settings["logit_scale"] == 1


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_new_head_on_few_wide_rows_is_calibrated(pretrained):
    y = torch.arange(2600) % 10
    x = (0.2 * torch.randn(10, 256)[y] + torch.randn(2600, 256)).relu()
    net, train, test = nn.Linear(256, 10), (x[:500], y[:500]), (x[500:2500], y[500:2500])
    model = pb.BNN(net, likelihood=pb.Categorical())
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(train[0]), train[1]).backward()
        optimizer.step()
    model = pb.BNN(net, likelihood=pb.Categorical()) if pretrained else model
    # A head that has seen all training rows leaves none to hold out, so it needs valid=.
    valid = (x[2500:], y[2500:]) if pretrained else None
    post = pb.fit(model, train, pb.Laplace(), pretrained=pretrained, valid=valid)
    prediction = post.predict(test[0])
    confidence, chosen = prediction.probs.max(1)
    assert -prediction.log_prob(test[1]).mean() <= nn.functional.cross_entropy(
        net(test[0]), test[1]
    )
    assert abs(confidence.mean() - (chosen == test[1]).float().mean()) < 0.1
