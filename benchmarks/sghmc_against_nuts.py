"""How closely SGHMC, at its own step size and friction, follows long NUTS runs on a small network.

Two NUTS runs differ by Monte Carlo error alone, so their gap is the yardstick.
"""

import argparse
from pathlib import Path

import torch
from timing import print_table

import pyrobnn as pb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoints", type=Path, help="A folder to keep the progress in.")
    options = parser.parse_args()
    torch.manual_seed(0)
    x = torch.cat([torch.rand(20, 1) - 1.5, torch.rand(20, 1) + 0.5])
    y = (2 * x[:, 0]).sin() + 0.15 * torch.randn(40)
    model = pb.BNN(pb.MLP(1, 1, hidden=[8], activation="tanh"), likelihood=pb.Gaussian())
    grid = torch.linspace(-2.5, 2.5, 101)[:, None]
    nuts = pb.NUTS(num_chains=4, num_samples=200, warmup_steps=100, max_tree_depth=7)
    sghmc = pb.SGHMC(num_chains=4, num_samples=500, steps_per_sample=200)
    keep = options.checkpoints
    runs = {"first": (nuts, 0), "A second NUTS run": (nuts, 1), "SGHMC": (sghmc, 0)}
    posts = {
        name: pb.fit(
            model,
            (x, y),
            method,
            seed=seed,
            workers=options.workers,
            checkpoint=keep and keep / name,
        )
        for name, (method, seed) in runs.items()
    }
    predictions = {name: post.predict(grid) for name, post in posts.items()}
    first, rows = predictions.pop("first"), []
    for name, other in predictions.items():
        gaps = (other.mean - first.mean, other.std - first.std)
        record = posts[name].record
        rms = (f"{(gap / first.std).square().mean().sqrt():.3f}" for gap in gaps)
        rows.append((name, *rms, f"{record.gradient_steps:,}"))
    title = "RMS gap to a NUTS run over 101 inputs, in its predictive standard deviations"
    print_table(title, ["", "Mean", "Standard deviation", "Gradient steps"], rows)


if __name__ == "__main__":
    main()
