"""`fit` with no method given, beside laplace-torch on four UCI sets and an ensemble on images.

The peer's posterior is full, with a precision for each parameter tensor and the noise tuned by its
evidence. It is scored after one MAP fit and again after retraining under the tuned values, and the
better mean on each set's test rows stands for it.
"""

import argparse
import math
import time
import warnings

import numpy as np
import torch
from timing import hardware, print_table
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.data.declared import Data
from pyrobnn.data.splits import load_split

TARGETS = {"concrete": -2.90, "energy": -0.60, "yacht": -0.40, "wine": -0.93}
# Adam's rate is the best of 0.003, 0.006, 0.012 and 0.02 on 10,000 held-out training images.
RATES = {"adam": 0.012, "muon": 0.02}


def ours(split, seed):
    torch.manual_seed(seed)
    model = pb.BNN(pb.MLP(split.sizes["in_features"], 1, hidden=[50]), likelihood=pb.Gaussian())
    started = time.process_time()
    post = pb.fit(model, split.train, preprocessing=split.preprocessing, seed=seed, progress=False)
    seconds, scores = time.process_time() - started, pb.diagnostics.evaluate(post, split.test)
    return -scores["nll"], scores["coverage"], seconds


def train_mode(net, x, y, precisions, noise, steps, lr):
    optimizer = torch.optim.Adam(net.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        ((net(x) - y).square().sum() / (2 * noise**2)).backward()
        for weight, precision in zip(net.parameters(), precisions, strict=True):
            weight.grad.add_(weight.detach(), alpha=precision)
        optimizer.step()
        schedule.step()


def tune(fitted, logs):
    """Maximise the peer's evidence over log precisions and, last, the log noise."""
    logs = logs.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logs], max_iter=12, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        values = logs.clamp(-9, 12).exp()
        value = -fitted.log_marginal_likelihood(values[:-1], values[-1])
        value.backward()
        return value

    optimizer.step(loss)
    values = logs.detach().clamp(-9, 12).exp()
    fitted.prior_precision, fitted.sigma_noise = values[:-1], values[-1]
    return values.log()


def peer(split, seed):
    """Return the test log-likelihood after one MAP fit, and after a second."""
    from laplace import Laplace

    columns, scale = split.preprocessing, split.preprocessing.target_scale
    (x, y), (x_test, y_test) = (
        (columns.inputs(x).double(), (columns.observed(y)[:, None] - columns.target_shift) / scale)
        for x, y in (split.train, split.test)
    )
    torch.manual_seed(seed)
    net, logs = pb.MLP(x.shape[1], 1, hidden=[50]), torch.tensor([0, 0, 0, 0, math.log(0.3)])
    scores = []
    for steps, lr in ((1000, 0.02), (500, 0.005)):
        *precisions, noise = logs.exp().tolist()
        train_mode(net.float(), x.float(), y.float(), precisions, noise, steps, lr)
        fitted = Laplace(net.double(), "regression", "all", "full")
        fitted.fit(DataLoader(TensorDataset(x, y.double()), 512))
        # Rounding leaves negative eigenvalues, which make the peer's evidence NaN at a small noise.
        values, vectors = torch.linalg.eigh(fitted.H)
        fitted.H = (vectors * values.clamp(min=0)) @ vectors.T
        logs = tune(fitted, logs.double())
        mean, variance = fitted(x_test)
        spread = (variance[:, 0] + fitted.sigma_noise**2).sqrt()
        density = torch.distributions.Normal(mean, spread).log_prob(y_test)
        scores.append(float(density.mean()) - math.log(scale))
    return scores


def spell(values):
    if len(values) == 1:
        return f"{values[0]:.3f}"
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / math.sqrt(len(values)):.3f}"


def table(name, splits):
    mine, theirs = [], []
    for number in range(splits):
        split = load_split(Data(source=name), number)
        mine.append(ours(split, number))
        theirs.append(peer(split, number))
    scores, coverage, seconds = np.transpose(mine)
    best = max(np.transpose(theirs), key=np.mean)
    ahead, time_taken = spell(scores - best), f"{seconds.mean():.0f} s"
    return (
        name,
        spell(scores),
        TARGETS[name],
        spell(best),
        ahead,
        f"{coverage.mean():.1%}",
        time_taken,
    )


def images(rows, seeds):
    """Fit LeNet with no settings, and then deep ensembles in at least the same time."""
    split = load_split(Data(source="fashion-mnist", normalize=True, train_rows=rows), 0)

    def timed(method, seed):
        torch.manual_seed(seed)
        model = pb.BNN(pb.LeNet(), likelihood=pb.Categorical())
        started = time.process_time()
        post = pb.fit(model, split.train, method, seed=seed, progress=False)
        return post, time.process_time() - started

    def row(name, method):
        """Return the table's row and the mean time of a fit."""
        runs = []
        for seed in range(seeds):
            post, seconds = timed(method, seed)
            scores = pb.diagnostics.evaluate(post, split.test)
            runs.append([*map(scores.get, ("nll", "accuracy", "ece")), seconds])
        *columns, seconds = np.transpose(runs)
        return (name, *map(spell, columns), f"{seconds.mean():.0f} s"), seconds.mean()

    default, budget = row("No method given", None)
    yield default
    for optimizer, lr in RATES.items():
        one, two = (timed(pb.MAP(epochs=n, optimizer=optimizer), 0)[1] for n in (1, 2))
        epochs = math.ceil(budget / (5 * min(two - one, one)))
        method = pb.Ensemble(method=pb.MAP(epochs=epochs, lr=lr, optimizer=optimizer))
        yield row(f"Five networks, {epochs} epochs of {optimizer.capitalize()}", method)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*TARGETS, "fashion-mnist"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--images", type=int, help="Train on this many images, not on all.")
    parser.add_argument("--seeds", type=int, default=3, help="For the images.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if names := [name for name in options.only if name in TARGETS]:
        header = [
            "",
            "pyrobnn",
            "Target",
            "laplace-torch",
            "Ahead by",
            "90% coverage",
            "Time a fit",
        ]
        title = f"Test log-likelihood over {options.splits} splits; CPU time on {hardware()}"
        print_table(title, header, (table(name, options.splits) for name in names))
    if "fashion-mnist" in options.only:
        title = f"LeNet on Fashion-MNIST over {options.seeds} seeds; CPU time on {hardware()}"
        print_table(
            title, ["", "NLL", "Accuracy", "ECE", "Time"], images(options.images, options.seeds)
        )


if __name__ == "__main__":
    main()
