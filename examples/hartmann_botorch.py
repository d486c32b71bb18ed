"""Bayesian optimisation of Hartmann-6 through BoTorch, beside its own GP and random search.

python examples/hartmann_botorch.py    # needs the "botorch" extra
"""

import argparse
import warnings

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

import pyrobnn as pb
from pyrobnn.botorch import as_model

objective, START = Hartmann(6, negate=True), 20
BOX = torch.tensor([[-1.0] * 6, [1.0] * 6], dtype=torch.float64)


def network(x, y):
    net = pb.MLP(6, 1, hidden=[40]).double()
    model = pb.BNN(net, pb.Isotropic(0.5), likelihood=pb.Gaussian(0.05))
    method = pb.Laplace(training=pb.MAP(epochs=200, lr=0.03))
    return as_model(pb.fit(model, (x, y), method, progress=False))


def gaussian_process(x, y):
    model = SingleTaskGP(x, y, input_transform=Normalize(6, bounds=BOX))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def regret(surrogate, seed, steps):
    torch.manual_seed(seed)
    x = torch.rand(START + steps, 6, dtype=torch.float64)
    for seen in range(START, len(x)) if surrogate else ():
        y = objective(x[:seen])[:, None]
        y = (y - y.mean()) / y.std()
        improvement = LogExpectedImprovement(surrogate(2 * x[:seen] - 1, y), y.max())
        x[seen] = (
            optimize_acqf(
                improvement, BOX, 1, 4, 256, {"maxiter": 15}, retry_on_optimization_warning=False
            )[0][0]
            + 1
        ) / 2
    return objective.optimal_value - objective(x).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, surrogate in {"pyrobnn": network, "GP": gaussian_process, "random": None}.items():
        each = torch.stack([regret(surrogate, s, options.steps) for s in range(options.seeds)])
        print(f"{name}: regret {each.mean():.2f} ± {each.std() / len(each) ** 0.5:.2f}", flush=True)
