"""Every method, with its rates left out, gives a sensible answer on small and awkward problems."""

import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.auto import choice

TRAINING = pb.MAP(epochs=150)
CHAINS = {"num_chains": 2, "num_samples": 15, "warmup_steps": 25, "steps_per_sample": 10}
METHODS = {
    "map": TRAINING,
    "laplace": pb.Laplace(training=TRAINING),
    "swag": pb.SWAG(epochs=20, training=TRAINING),
    "vi": pb.VI(epochs=400),
    "low-rank-vi": pb.VI(guide="singular", epochs=400),
    "ensemble": pb.Ensemble(method=TRAINING, size=2),
    "sghmc": pb.SGHMC(**CHAINS),
    "px-sghmc": pb.PXSGHMC(**CHAINS),
    "nuts": pb.NUTS(num_chains=1, num_samples=10, warmup_steps=15, max_tree_depth=3),
    "diffusion": pb.LaplaceDiffusion(num_samples=4, num_steps=3, training=TRAINING),
    "chosen": None,
    "mclmc": pb.MCLMC(**CHAINS),
}
PRIORS = {"low-rank-vi": pb.LowRank(1), "px-sghmc": pb.Expanded()}

# Runs this short may rightly doubt themselves, and so may a MAP whose epochs are given.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*The noise was estimated on rows:pyrobnn.PyroBNNWarning",
    "ignore:The chains ran at a kinetic temperature:pyrobnn.PyroBNNWarning",
    "ignore:SWAG's spread comes from minibatch noise:pyrobnn.PyroBNNWarning",
)


def regressions(seed):
    """Return inputs, targets, and the most RMSE on them that a sensible fit has."""
    generator = torch.Generator().manual_seed(seed)
    x, noise, other = (torch.randn(*s, generator=generator) for s in [(40, 2), (40,), (40,)])
    line = 0.8 * x[:, 0] - 0.4 * x[:, 1]
    wild = line + 0.1 * noise / other
    return {
        "one row": (x[:1], line[:1], 3.0),
        "two rows": (x[:2], line[:2], 3.0),
        "no noise": (x, line, 0.3),
        "repeats": (x[:12].repeat(3, 1), line[:12].repeat(3), 0.4),
        "constant target": (x, torch.ones(40), 0.2),
        "zero target": (x, torch.zeros(40), 0.2),
        "constant column": (x * torch.tensor([1, 0]) + 1, x[:, 0] + 0.1 * noise, 0.4),
        "constant inputs": (torch.zeros(40, 2), noise, 1.2 * float(noise.std())),
        "heavy tails": (x, wild, 1.2 * float(wild.square().mean().sqrt())),
    }


def classifications(seed):
    """Return inputs, labels, and the least mean probability that a sensible fit gives them."""
    x = torch.randn(40, 2, generator=torch.Generator().manual_seed(seed))
    return {
        "one row": (x[:1], torch.ones(1).long(), 0.3),
        "one class": (x, torch.zeros(40).long(), 0.8),
        "separable": (x + x.sign(), (x[:, 0] > 0).long(), 0.8),
        "contradictions": (x[:1].repeat(40, 1), torch.arange(40) % 2, 0.45),
    }


@pytest.fixture
def fit(method, monkeypatch):
    monkeypatch.setattr(choice, "_USUAL_STEPS", 400)
    monkeypatch.setattr(choice, "_DRAWS", 40)
    monkeypatch.setattr(choice, "_WARMUP", 40)
    monkeypatch.setattr(choice, "_USUAL_MEMBERS", 1)
    monkeypatch.setattr("pyrobnn.inference.training.map._STEPS", 150)

    def run(x, y, likelihood, outputs):
        net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, outputs))
        model = pb.BNN(net, PRIORS.get(method, pb.Isotropic()), likelihood=likelihood)
        return pb.fit(model, (x, y), METHODS[method], progress=False).predict(x)

    return run


def seed_of(method):
    return list(METHODS).index(method)


@pytest.mark.parametrize("problem", regressions(0))
@pytest.mark.parametrize("method", METHODS)
def test_a_regression_is_near_its_targets_and_knows_how_near(fit, method, problem):
    x, y, most = regressions(seed_of(method))[problem]
    prediction = fit(x, y, pb.Gaussian(), 1)
    error = (prediction.mean - y).abs()
    assert prediction.log_prob(y).isfinite().all()
    assert error.square().mean().sqrt() < most
    assert (error <= 3 * prediction.std).float().mean() >= 0.85
    assert prediction.std.median() < (20 if len(y) < 3 else 3 * most)


@pytest.mark.parametrize("problem", classifications(0))
@pytest.mark.parametrize("method", METHODS)
def test_a_classifier_favours_its_labels(fit, method, problem):
    x, y, least = classifications(seed_of(method))[problem]
    prediction = fit(x, y, pb.Categorical(), 2)
    assert prediction.log_prob(y).exp().mean() > least
    assert -prediction.log_prob(y).mean() < 1.3 and prediction.mutual_information.isfinite().all()
