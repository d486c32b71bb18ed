"""Muon's steps, against the SVD, torch's own optimiser and a known mode."""

import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.checks import bind
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training import muon
from pyrobnn.inference.training.loop import train
from tests.problems import regression, summary


@pytest.mark.parametrize("shape", [(5, 12), (12, 5), (1, 7), (6, 6)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_the_direction_keeps_the_singular_vectors_and_levels_their_values(shape, size):
    left, _, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = size * torch.logspace(0, -2, min(shape)).double()
    found = left.T @ muon.direction(left * values @ right) @ right.T
    found = found / max(1, shape[0] / shape[1]) ** 0.5
    torch.testing.assert_close(found, found.diagonal().diag())
    assert 0.68 < found.diagonal().min() <= found.diagonal().max() < 1.21


def test_no_momentum_is_no_step():
    assert not muon.direction(torch.zeros(3, 4)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_the_steps_are_torchs_muon_beside_adam():
    steps, slopes, flat = 6, torch.randn(6, 27), torch.randn(27)
    start, matrix, rest = flat.clone(), flat[3:].view(6, 4).clone(), flat[:3].clone()
    peers = (
        torch.optim.Muon([matrix], lr=0.05, momentum=0.9, weight_decay=0),
        torch.optim.Adam([rest], lr=0.01, betas=(0.9, 0.99)),
    )
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(peer, steps) for peer in peers]
    for slope in slopes:
        rest.grad, matrix.grad = slope[:3], slope[3:].view(6, 4)
        for part in (*peers, *schedules):
            part.step()
    matrices = [(slice(3, 27), (6, 4))]
    train(flat, lambda step: slopes[step - 1], muon.Muon(matrices), steps=steps, lr=0.05)
    torch.testing.assert_close(flat[:3], rest)
    gap = (flat[3:] - matrix.flatten()).norm() / (flat - start)[3:].norm()
    assert gap < 0.05  # torch's rounds are in bfloat16


def test_only_plain_hidden_matrices_are_orthogonalised():
    layers = [nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 2), nn.Flatten(), nn.LayerNorm(8)]
    net = nn.Sequential(*layers, *(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 1))
    priors = {"4": pb.Frozen(), "5": pb.Point(), "6": pb.LowRank(2), "*": pb.Isotropic()}
    model = pb.BNN(net, priors, likelihood=pb.Gaussian())
    rows = model.rows(regression())
    model, found, _ = bind(model, rows)
    target = DirectTarget(model, rows, found.output, points=True)
    where = target.layout.slices
    expected = [(where["1.weight"], (4, 2)), (where["5.weight"], (8, 8))]
    assert muon.hidden_matrices(target, found.last_layer) == expected


def test_the_last_layer_is_the_last_to_run_and_a_bag_of_embeddings_is_no_map():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.bag, self.body = nn.Linear(5, 1), nn.EmbeddingBag(9, 4), nn.Linear(4, 5)

        def forward(self, x):
            return self.head(self.body(self.bag(x)))

    model = pb.BNN(HeadFirst(), likelihood=pb.Gaussian())
    rows = model.rows((torch.randint(9, (6, 3)), torch.randn(6)))
    model, found, _ = bind(model, rows)
    target = DirectTarget(model, rows, found.output)
    expected = [(target.layout.slices["body.weight"], (5, 4))]
    assert muon.hidden_matrices(target, found.last_layer) == expected


def test_it_finds_the_mode_of_a_ridge_regression():
    (x, y), net = regression(outputs=2), nn.Sequential(*(nn.Linear(n, 2, False) for n in (3, 2)))
    nn.init.eye_(net[1].weight)
    priors = {"0": pb.Isotropic(0.5), "1": pb.Frozen()}
    model = pb.BNN(net.double(), priors, likelihood=pb.Gaussian(1.0))
    post = pb.fit(model, (x, y), pb.MAP(epochs=400, optimizer="muon"))
    x, y = x.double(), y.double()
    exact = torch.linalg.solve(x.T @ x + 4 * torch.eye(3), x.T @ y).T
    torch.testing.assert_close(post.start(0)["0.weight"], exact, atol=1e-3, rtol=0)
    assert post.record.settings["lr"] == 0.02


def test_it_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    model, data = pb.BNN(pb.MLP(3, 1, hidden=[6, 6]), likelihood=pb.Gaussian()), regression()
    method, direction, calls = pb.MAP(epochs=10, batch_size=8, optimizer="muon"), muon.direction, []
    whole = pb.fit(model, data, method)

    def failing(momentum):
        calls.append(momentum)
        if len(calls) == 41:
            raise KeyboardInterrupt
        return direction(momentum)

    monkeypatch.setattr("pyrobnn.inference.runtime.checkpoints.folder.Loop.is_due", lambda *_: True)
    monkeypatch.setattr(muon, "direction", failing)
    with pytest.raises(KeyboardInterrupt):
        pb.fit(model, data, method, checkpoint=tmp_path)
    resumed = pb.fit(model, data, method, checkpoint=tmp_path)
    assert len(calls) == 2 * 40 + 1
    assert summary(resumed.predict(data[0])).equal(summary(whole.predict(data[0])))


def test_an_unknown_optimizer_is_refused():
    with pytest.raises(pb.SettingError, match="Did you mean 'muon'"):
        pb.MAP(optimizer="moun")


@pytest.mark.cuda
def test_on_cuda():
    model, (x, y) = pb.BNN(pb.MLP(3, 1), likelihood=pb.Gaussian()), regression()
    here, there = (
        pb.fit(model, (x, y), pb.MAP(epochs=5, optimizer="muon"), device=device).predict(x).mean
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(there.cpu(), here, atol=1e-2, rtol=0)
