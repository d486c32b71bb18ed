"""Class weights and multi-label targets, against repeated rows, torch and scikit-learn."""

import numpy as np
import pytest
import torch
from pyro import poutine
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F

import pyrobnn as pb
from tests.problems import QUICK, classification, small_net, summary

WEIGHTS = torch.tensor([0.5, 3.0, 1.0]).double()


def densities(likelihood, output, y):
    """The three routes to the log-likelihood, and its gradient by hand and by autograd."""
    likelihood, output = likelihood.resolve(output, y), output.clone().requires_grad_()
    total = likelihood.log_prob(output, y, {}).sum()
    assert torch.allclose(likelihood.distribution(output, {}).log_prob(y).sum(), total)
    slope = likelihood.gradient(output.detach(), y, {}, 2.0)[0]
    assert torch.allclose(slope, torch.autograd.grad(-2 * total, output)[0])
    return total.detach()


@pytest.mark.parametrize("positions", [(), (2, 4)])
def test_weighted_and_ignored_labels_are_torchs_cross_entropy(positions):
    output, y = torch.randn(6, 3, *positions).double(), torch.randint(3, (6, *positions))
    y[1] = -100
    for weights in (None, WEIGHTS):
        likelihood = pb.Categorical(class_weights=weights, ignore_index=-100)
        expected = -F.cross_entropy(output, y, weights, reduction="sum")
        assert torch.allclose(densities(likelihood, output, y), expected)


def test_a_pair_for_each_label_is_torchs_positive_weight():
    output, y = torch.randn(6, 3).double(), torch.randint(2, (6, 3)).double()
    likelihood = pb.Bernoulli(class_weights=[(1, weight) for weight in WEIGHTS.tolist()])
    loss = F.binary_cross_entropy_with_logits(output, y, pos_weight=WEIGHTS, reduction="sum")
    assert torch.allclose(densities(likelihood, output, y), -loss)


def test_the_trace_counts_a_weight_of_two_as_a_repeated_row():
    net, (x, y) = small_net(3), classification()
    values = {name: weight.detach() for name, weight in net.named_parameters()}

    def log_joint(likelihood, *data):
        model = poutine.condition(pb.BNN(net, likelihood=likelihood), values)
        return poutine.trace(model).get_trace(*data).log_prob_sum()

    repeated = torch.cat([x, x[y == 1]]), torch.cat([y, y[y == 1]])
    weighted = log_joint(pb.Categorical(class_weights=[1, 2, 1]), x, y)
    assert torch.allclose(weighted, log_joint(pb.Categorical(), *repeated))


@pytest.mark.parametrize("kind", [pb.Bernoulli, pb.Categorical])
def test_laplace_is_that_of_repeated_rows_where_the_network_fits_the_frequencies(kind):
    group = torch.arange(600) % 3
    x, y = F.one_hot(group).double(), (torch.rand(600) < 0.1 + 0.2 * group).long()
    repeated = torch.cat([x, *[x[y == 1]] * 4]), torch.cat([y, *[y[y == 1]] * 4])
    net = nn.Linear(3, 1 if kind is pb.Bernoulli else 2, bias=False).double()
    weighted, plain = (
        pb.fit(pb.BNN(net, pb.Isotropic(30.0), likelihood=likelihood), data, method)
        for method in [pb.Laplace(training=pb.MAP(epochs=300, lr=0.1))]
        for likelihood, data in ((kind(class_weights=(1, 5)), (x, y)), (kind(), repeated))
    )
    assert weighted.log_evidence == pytest.approx(plain.log_evidence, abs=0.01)
    assert torch.allclose(*(summary(post.predict(x[:3])) for post in (weighted, plain)), rtol=0.01)


def test_the_balanced_mode_is_scikit_learns():
    x = torch.randn(200, 2).double()
    y = (x[:, 0] + torch.randn(200) > 1.5).long()
    likelihood = pb.Bernoulli(class_weights="balanced")
    model = pb.BNN(nn.Linear(2, 1, bias=False).double(), pb.Isotropic(1.0), likelihood=likelihood)
    post = pb.fit(model, (x, y), pb.MAP(epochs=300, lr=0.1))
    peer = LogisticRegression(class_weight="balanced", fit_intercept=False, tol=1e-8).fit(x, y)
    assert np.allclose(post.weights(1)[0]["weight"], peer.coef_, atol=1e-3)
    assert model.likelihood == likelihood


def test_balanced_weights_are_counted_for_each_class_and_label():
    x, y = classification()
    model = pb.BNN(small_net(4), likelihood=pb.Categorical(class_weights="balanced"))
    expected = compute_class_weight("balanced", classes=np.arange(3), y=y.numpy())
    settled = pb.fit(model, (x, y), QUICK["map"]).model.likelihood
    assert settled.class_weights == pytest.approx([*expected, 1])
    with pytest.raises(ValueError, match="give the numbers"):
        poutine.trace(model).get_trace(x, y).log_prob_sum()
    labels = torch.stack([torch.arange(30) < 3, torch.arange(30) < 15], 1)
    model = pb.BNN(small_net(2), likelihood=pb.Bernoulli(class_weights="balanced"))
    settled = pb.fit(model, (x, labels), QUICK["map"]).model.likelihood
    assert np.allclose(settled.class_weights, [[30 / 54, 5], [1, 1]])


def test_the_labels_of_a_linear_model_are_separate_problems():
    x = torch.randn(40, 3).double()
    y, net = x[:, :2] + torch.randn(40, 2) > 0, nn.Linear(3, 2).double()

    def laplace(net, y):
        model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Bernoulli())
        return pb.fit(model, (x, y), pb.Laplace(link="probit"), pretrained=True)

    parts = [nn.Linear(3, 1).double() for _ in range(2)]
    for at, part in enumerate(parts):
        part.load_state_dict({name: w[at : at + 1] for name, w in net.state_dict().items()})
    joint, alone = laplace(net, y), [laplace(part, y[:, at]) for at, part in enumerate(parts)]
    assert joint.log_evidence == pytest.approx(sum(post.log_evidence for post in alone))
    assert torch.allclose(
        joint.predict(x).probs, torch.stack([p.predict(x).probs for p in alone], 1)
    )


def test_temperature_scaling_counts_the_weights():
    x, y = classification(300)
    net = small_net(3)
    net = pb.fit(
        pb.BNN(net, likelihood=pb.Categorical()), (x, y), QUICK["map"]
    ).model.network.module
    y[::4] = 1
    repeated = torch.cat([x, x[y == 1]]), torch.cat([y, y[y == 1]])
    weighted, plain = (
        pb.fit(
            pb.BNN(net, likelihood=pb.Categorical(class_weights=weights)),
            (x, y),
            pb.MAP(logit_scale="tune"),
            pretrained=True,
            valid=valid,
        ).logit_scale
        for weights, valid in (([1, 2, 1], (x, y)), (None, repeated))
    )
    assert weighted == pytest.approx(plain, rel=0.005)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pb.Categorical(class_weights=[1, 0, 1]), pb.SettingError, "positive"),
        (lambda: pb.Categorical(class_weights={0: 1}), pb.SettingError, "order of the labels"),
        (lambda: pb.Bernoulli(class_weights=[1, 2, 3]), pb.SettingError, "the pair"),
        (lambda: pb.Categorical(class_weights=[1, 2]), pb.DataError, "2 class weights for 3"),
        (lambda: pb.Bernoulli(class_weights=[(1, 2)] * 2), pb.DataError, "for 2 labels"),
    ],
)
def test_bad_weights_are_named(make, error, message):
    with pytest.raises(error, match=message):
        pb.fit(pb.BNN(small_net(3), likelihood=make()), classification(), QUICK["map"])
