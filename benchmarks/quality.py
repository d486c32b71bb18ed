"""`fit` with no method given, beside deep ensembles of LeNet on Fashion-MNIST."""

import argparse
import math
import time
import warnings

import numpy as np
import torch
from timing import hardware, print_table

import pyrobnn as pb
from pyrobnn.study.datasets import Data, load_split

# Adam's rate is the best of 0.003, 0.006, 0.012 and 0.02 on 10,000 held-out training images.
RATES = {"adam": 0.012, "muon": 0.02}


def spell(values):
    if len(values) == 1:
        return f"{values[0]:.3f}"
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / math.sqrt(len(values)):.3f}"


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
    parser.add_argument("--images", type=int, help="Train on this many images, not on all.")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    title = f"LeNet on Fashion-MNIST over {options.seeds} seeds; CPU time on {hardware()}"
    header = ["", "NLL", "Accuracy", "ECE", "Time"]
    print_table(title, header, images(options.images, options.seeds))


if __name__ == "__main__":
    main()
