"""With few rows, the noise comes from rows that were really unseen, and notes say what was."""

import pytest
import torch

import pyrobnn as pb
from tests.problems import regression, small_net


def coverage(post, x, y):
    low, high = post.predict(x).interval(0.9)
    return float(((low < y) & (y < high)).float().mean())


def test_heteroscedastic_laplace_covers_without_validation_rows():
    x = torch.randn(2300, 5)
    noise = (0.1 + 0.4 * (2 * x[:, 0]).sigmoid()) * torch.randn(2300)
    y = (2 * x[:, 0]).sin() + 0.5 * x[:, 4] + noise
    model = pb.BNN(pb.MLP(5, 2, hidden=[32], activation="tanh"), likelihood=pb.Heteroscedastic())
    post = pb.fit(model, (x[:300], y[:300]), pb.Laplace())
    assert coverage(post, x[300:], y[300:]) == pytest.approx(0.9, abs=0.05)
    # The true model scores 0.06.
    assert -post.predict(x[300:]).log_prob(y[300:]).mean() < 0.6
    assert "Cross-validation on 240 rows" in post.record.notes[-1]


@pytest.mark.parametrize("rows", [12, 60])
def test_the_noise_of_map_is_near_its_error_on_new_rows(rows, monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.training.map._STEPS", 600)
    x, y = regression(1000)
    post = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), (x[:rows], y[:rows]), pb.MAP())
    prediction = post.predict(x[rows:])
    error = (prediction.mean - y[rows:]).square().mean().sqrt()
    assert 0.6 < prediction.std[0] / error < 1.7
    assert f"The noise was cross-validated on {rows} rows." in post.record.notes


@pytest.mark.parametrize("method", [pb.MAP(epochs=5), pb.VI(epochs=5)], ids=["map", "vi"])
def test_validation_rows_that_are_trained_on_are_not_called_held_out(method):
    (x, y), model = regression(100), pb.BNN(small_net(), likelihood=pb.Gaussian(0.3))
    notes = [
        " ".join(pb.fit(model, (x[:end], y[:end]), method, valid=(x[80:], y[80:])).record.notes)
        for end in (80, 90)
    ]
    assert "20 held-out rows" in notes[0]
    assert "held-out" not in notes[1] and "10 of those given equal a training row" in notes[1]


def test_rows_that_init_has_seen_are_not_called_held_out(monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.training.map._STEPS", 20)
    data, model = regression(), pb.BNN(small_net(), likelihood=pb.Gaussian(0.3))
    first = pb.fit(model, data, pb.MAP())
    assert "held-out" in first.record.notes[0]
    assert "held-out" not in " ".join(pb.fit(model, data, pb.MAP(), init=first).record.notes)


@pytest.fixture(scope="module")
def overfitted():
    """A network that plain Adam trained on the first 150 of these rows, whose noise is 0.3."""
    torch.manual_seed(0)
    x, net = torch.randn(1150, 5), pb.MLP(5, 1, hidden=[40], activation="tanh")
    y = (2 * x[:, :1]).sin() + 0.3 * torch.randn(1150, 1)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(600):
        optimizer.zero_grad()
        (net(x[:150]) - y[:150]).square().mean().backward()
        optimizer.step()
    return net, x, y


@pytest.mark.parametrize("method", [pb.MAP(), pb.Laplace()], ids=["map", "last layer"])
def test_a_pretrained_network_gets_the_noise_of_new_rows_from_seen_or_unseen(overfitted, method):
    net, x, y = overfitted
    model = pb.BNN(net, pb.LastLayer(), likelihood=pb.Gaussian())
    for rows, is_seen in ((slice(150), True), (slice(150, 300), False)):
        post = pb.fit(model, (x[rows], y[rows]), method, pretrained=True)
        assert coverage(post, x[300:], y[300:]) == pytest.approx(0.9, abs=0.07)
        assert any("had been trained on these rows" in n for n in post.record.notes) == is_seen


def test_a_last_layer_too_large_to_correct_warns(overfitted, monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.training.optimism._MOST_ENTRIES", 0)
    net, x, y = overfitted
    model = pb.BNN(net, pb.LastLayer(), likelihood=pb.Gaussian())
    with pytest.warns(pb.PyroBNNWarning, match="far too narrow"):
        pb.fit(model, (x[:150], y[:150]), pb.Laplace(), pretrained=True)
