"""Class probabilities as targets, against torch's losses and against repeated hard labels."""

import pyro
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pyrobnn as pb
from pyrobnn import diagnostics
from tests.problems import QUICK, classification, small_net

X = classification(12)[0].double()
VOTES = torch.randint(3, (12, 4), generator=torch.Generator().manual_seed(0))
SHARES = F.one_hot(VOTES, 3).double().mean(1)
WEIGHTS = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)


def negative_log_likelihood(likelihood, net, x, y):
    """Return it by the likelihood's own method, by its gradient's integral, and by Pyro's trace."""
    output = net(x).detach()
    bound = likelihood.resolve(output, y)
    aligned = bound.align(output, y)
    model = pb.BNN(net, pb.Frozen(), likelihood=likelihood)
    with pyro.validation_enabled(True):
        traced = pyro.poutine.trace(model).get_trace(x, y).log_prob_sum()
    slope = bound.gradient(output, aligned, {}, 1.0)[0]
    return -bound.log_prob(output, aligned, {}).sum(), -traced, slope


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("shape", [(6, 3), (6, 3, 2, 4)])
def test_categorical_is_cross_entropy(shape, weights):
    x, y = torch.randn(shape).double(), (3 * torch.randn(shape)).double().softmax(1)
    net = nn.PReLU().double()
    output = net(x).detach().requires_grad_()
    loss = F.cross_entropy(output, y, weights, reduction="sum")
    found = negative_log_likelihood(pb.Categorical(class_weights=weights), net, x, y)
    torch.testing.assert_close(found, (loss, loss, *torch.autograd.grad(loss, output)))


@pytest.mark.parametrize("heavy", [None, 3.0])
def test_bernoulli_is_binary_cross_entropy(heavy):
    net = nn.PReLU().double()
    output, weight = net(X).detach().requires_grad_(), heavy and X.new_tensor(heavy)
    loss = F.binary_cross_entropy_with_logits(output, SHARES, pos_weight=weight, reduction="sum")
    found = negative_log_likelihood(pb.Bernoulli(class_weights=heavy and (1, 3)), net, X, SHARES)
    torch.testing.assert_close(found, (loss, loss, *torch.autograd.grad(loss, output)))


@pytest.mark.parametrize("method", QUICK)
def test_one_hot_rows_fit_as_their_labels_do(method):
    model, labels = pb.BNN(small_net(3).double(), likelihood=pb.Categorical()), VOTES[:, 0]
    scores = []
    for y in (labels, F.one_hot(labels, 3)):
        post = pb.fit(model, (X[:8], y[:8]), QUICK[method], valid=(X[8:], y[8:]))
        scores.append(diagnostics.evaluate(post, (X + 1, y)))
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize("two", [False, True])
def test_shares_of_four_votes_weigh_a_quarter_of_the_votes(two):
    votes, shares = (VOTES == 0, SHARES[:, 0]) if two else (VOTES, SHARES)
    likelihood = pb.Bernoulli() if two else pb.Categorical()
    model = pb.BNN(small_net(1 if two else 3).double(), pb.Isotropic(1.0), likelihood=likelihood)
    repeated = X.repeat_interleave(4, 0), votes.flatten()
    soft, hard = (
        pb.fit(model, data, pb.Laplace(likelihood_temperature=factor), pretrained=True)
        for data, factor in (((X, shares), 1.0), (repeated, 4.0))
    )
    assert soft.log_evidence == pytest.approx(hard.log_evidence)
    torch.testing.assert_close(soft.predict(X).probs, hard.predict(X).probs)
    expected = hard.predict(repeated[0]).log_prob(repeated[1]).view(-1, 4).mean(1)
    torch.testing.assert_close(soft.predict(X).log_prob(shares), expected)
    scores = diagnostics.evaluate(soft, (X, shares)), diagnostics.evaluate(hard, repeated)
    assert [scores[0][key] for key in ("nll", "ece")] == pytest.approx(
        [scores[1][key] for key in ("nll", "ece")]
    )


def test_the_mode_has_the_probabilities_that_it_was_given():
    y = (X @ X.new_tensor([[1.0, 0, -1], [0, 2, 0], [0.5, 0, 0]])).softmax(1)
    model = pb.BNN(nn.Linear(3, 3).double(), pb.Isotropic(100.0), likelihood=pb.Categorical())
    post = pb.fit(model, (X, y), pb.MAP(epochs=400, lr=0.1))
    torch.testing.assert_close(post.predict(X).probs, y, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (pb.Categorical(), 2 * SHARES, "sum to 2 in row 0.*Bernoulli"),
        (pb.Categorical(), 2 * SHARES - 1 / 3, "cannot be negative"),
        (pb.Categorical(ignore_index=0), SHARES, "class probabilities"),
        (pb.Bernoulli(), SHARES + 1, "probabilities between them"),
    ],
)
def test_what_is_no_probability_is_refused(likelihood, y, message):
    with pytest.raises(pb.DataError, match=message):
        pb.fit(pb.BNN(small_net(3), likelihood=likelihood), (X, y), pb.MAP(epochs=1))
