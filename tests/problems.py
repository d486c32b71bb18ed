"""Small problems with known answers, and quick settings for every method."""

import warnings

import torch
from torch import nn

import pyrobnn as pb

# Linear(1, 1) with N(0, 1) priors and noise 0.5. The posterior is conjugate.
X = torch.tensor([[-1.0], [0.0], [1.0], [2.0]], dtype=torch.float64)
Y = torch.tensor([-1.0, 1.0, 2.0, 4.0], dtype=torch.float64)
DESIGN = torch.cat([X, torch.ones_like(X)], 1)
COVARIANCE = torch.linalg.inv(DESIGN.T @ DESIGN / 0.25 + torch.eye(2, dtype=torch.float64))
MEAN = COVARIANCE @ DESIGN.T @ Y / 0.25

QUICK = {
    "map": pb.MAP(epochs=20),
    "laplace": pb.Laplace(training=pb.MAP(epochs=20)),
    "diffusion": pb.LaplaceDiffusion(num_samples=3, num_steps=2, training=pb.MAP(epochs=20)),
    "swag": pb.SWAG(num_samples=3, num_snapshots=3, epochs=1, training=pb.MAP(epochs=20)),
    "sghmc": pb.SGHMC(num_samples=4, num_chains=2, warmup_steps=2, steps_per_sample=5),
    "nuts": pb.NUTS(num_samples=4, warmup_steps=4, max_tree_depth=2),
    "vi": pb.VI(epochs=20),
    "ensemble": pb.Ensemble(method=pb.MAP(epochs=10), size=2),
}


def linear_model():
    return pb.BNN(nn.Linear(1, 1).double(), pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))


def weight_and_bias(values):
    return torch.stack([values["weight"].flatten(), values["bias"].flatten()], 1)


def small_net(outputs=1, inputs=3):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def regression(rows=30, outputs=None):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 3, generator=generator)
    y = x[:, :outputs].sin() if outputs else x[:, 0].sin()
    return x, y + 0.1 * torch.randn(y.shape, generator=generator)


def classification(rows=30, classes=3):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(2))
    return x, x[:, :classes].argmax(1)


def task(name, rows=30):
    """Return a network, a likelihood and data."""
    return {
        "gaussian": lambda: (small_net(), pb.Gaussian(), regression(rows)),
        "fixed noise": lambda: (small_net(), pb.Gaussian(0.3), regression(rows)),
        "two outputs": lambda: (small_net(2), pb.Gaussian(), regression(rows, 2)),
        "categorical": lambda: (small_net(3), pb.Categorical(), classification(rows)),
        "bernoulli": lambda: (small_net(), pb.Bernoulli(), classification(rows, 2)),
    }[name]()


TASKS = ("gaussian", "fixed noise", "two outputs", "categorical", "bernoulli")


def summary(prediction):
    """One tensor that pins down a prediction."""
    if hasattr(prediction, "probs"):
        return torch.cat([prediction.probs.flatten(), prediction.mutual_information.flatten()])
    parts = (prediction.mean, prediction.epistemic_std, prediction.aleatoric_std)
    return torch.cat([part.flatten() for part in parts])


def fit_save_load_and_go_on(prior, method, path):
    """Check that a fit predicts alike from its file and can start another; return both copies."""
    net, likelihood, (x, y) = task("gaussian")
    model = pb.BNN(net.double(), prior, likelihood=likelihood)
    post = pb.fit(model, (x, y), method)
    post.save(path)
    loaded = pb.load(path, small_net())
    assert summary(loaded.predict(x)).equal(summary(post.predict(x)))
    with warnings.catch_warnings():  # one epoch from a start that has seen the rows
        warnings.filterwarnings("ignore", "The noise was estimated on rows")
        again = pb.fit(model, (x, y), pb.MAP(epochs=1, lr=1e-9), init=loaded)
    torch.testing.assert_close(again.start(0), post.start(0))
    return post, loaded
