"""The default for a classifier that was trained elsewhere, and modes on few rows."""

import copy

import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_diabetes, load_digits
from torch.nn.functional import cross_entropy

import pyrobnn as pb
from pyrobnn.posterior.predictions.links import pooled_probit
from tests.problems import classification, small_net


def digits(*sizes):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))[: sum(sizes)]
    return [((x[rows] / 8 - 1).float(), y[rows]) for rows in order.split(sizes)]


def trained(net, data, steps, **options):
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(net(data[0]), data[1], **options).backward()
        optimizer.step()
    return net.requires_grad_()


def after_the_fact(net, data, prior, **options):
    model = pb.BNN(net, prior, likelihood=pb.Categorical())
    return pb.fit(model, data, pretrained=True, progress=False, **options)


def nll(post, x, y):
    return -post.predict(x).log_prob(y).mean()


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.LastLayer()])
@pytest.mark.parametrize(("steps", "smoothing"), [(12, 0), (200, 0.1), (1500, 0)])
def test_it_is_no_worse_than_the_network_or_its_temperature_scaling(prior, steps, smoothing):
    train, valid, (x, y) = digits(200, 500, 1000)
    net = trained(pb.MLP(64, 10, hidden=[40]), train, steps, label_smoothing=smoothing)
    with torch.no_grad():
        logits, held = net(x), net(valid[0])
    post = after_the_fact(net, train, prior)
    assert post.predict(x).probs.argmax(1).equal(logits.argmax(1))
    assert nll(post, x, y) < cross_entropy(logits, y)
    best = minimize_scalar(lambda f: cross_entropy(f * held, valid[1]).item(), bounds=(0.1, 9)).x
    tuned = after_the_fact(net, train, prior, valid=valid)
    assert nll(tuned, x, y) < cross_entropy(best * logits, y) + 0.01


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.LastLayer()])
def test_its_passes_estimate_the_exact_covariances_link(prior, tmp_path):
    (x, y), net = classification(40), small_net(3).double()
    post = after_the_fact(net, (x.double(), y), prior)
    post.save(tmp_path / "post")
    assert pb.load(tmp_path / "post", net).predict(x).probs.equal(post.predict(x).probs)
    far, post = 3 * x, post.with_predictive(link_spread=1.0)
    mean, covariance = post.covariance.output_moments(post.linearization, far.double())
    exact = pooled_probit(
        mean * post.predictive.link_mean, covariance * post.predictive.link_spread**2
    )
    found = post.predict(far, num_samples=3000).log_probs
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.002)
    assert (exact - (mean * post.predictive.link_mean).log_softmax(1)).abs().max() > 0.05


@pytest.mark.parametrize("method", [pb.MAP(), pb.Laplace(training=pb.MAP(epochs=800))])
def test_a_deep_classifier_on_forty_rows_does_not_collapse_to_a_constant(method):
    train, (x, y) = digits(40, 1000)
    net = pb.MLP(64, 10, hidden=[64] * 4, activation="tanh")
    peer = (trained(copy.deepcopy(net), train, 100)(x).argmax(1) == y).float().mean()
    post = pb.fit(pb.BNN(net, likelihood=pb.Categorical()), train, method, progress=False)
    assert pb.diagnostics.evaluate(post, (x, y))["accuracy"] > peer - 0.1 > 0.4


def test_folds_tighten_the_prior_of_a_regression_that_fits_its_noise():
    x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
    x, y = x / x.std(0), (y - y.mean()) / y.std()
    model = pb.BNN(pb.MLP(10, 1, hidden=[50]), likelihood=pb.Gaussian())
    post = pb.fit(model, (x[:300], y[:300]), pb.Laplace(), progress=False)
    line = torch.linalg.lstsq(x[:300], y[:300, None]).solution[:, 0]
    errors = (mean - y[300:] for mean in (post.predict(x[300:]).mean, x[300:] @ line))
    assert next(errors).norm() < 1.05 * next(errors).norm()
