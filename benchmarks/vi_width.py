"""How wide low-rank VI ends, from starts a factor of ten apart, inside and outside the data.

The toy is that of Touré and Stephens (2026). Its width is theirs too: the median interquartile
range of drawn functions, on [0.1, 0.6] inside the data and on [0.5, 1.5] outside. On MNIST, the
width is the mutual information of test images, and of Fashion-MNIST's.
"""

import statistics
from unittest import mock

import torch
from timing import hardware, print_table

import pyrobnn as pb
from pyrobnn.study.datasets import Data, load_split

SEEDS, STARTS = range(3), (0.002, 0.02)
INSIDE, NEAR, OUTSIDE = (0.1, 0.6), (0.6, 0.85), (0.5, 1.5)
MIXTURE = pb.ScaleMixture(2.0)
PAPER = {"epochs": 800, "batch_size": 128, "lr": 5e-4, "kl_weight": 1e-4, "anneal": 0.95}


def toy(seed, start, entries, **settings):
    torch.manual_seed(seed)
    net = pb.MLP(1, 1, hidden=[100, 100], activation="tanh")
    prior = {"hidden.1": pb.LowRank(16, entries=entries), "*": entries}
    model = pb.BNN(net, prior, likelihood=pb.Gaussian(0.02 if settings else None))
    method = pb.VI(guide="singular", init_scale=start, **settings)
    post = pb.fit(model, load_split(Data(source="sinusoid"), 0).train, method, progress=False)

    def width(span):
        draws = post.sample_functions(torch.linspace(*span, 100)[:, None], 1000)
        return float(draws.quantile(torch.tensor([0.25, 0.75]), dim=0).diff(dim=0).median())

    return width(INSIDE), width(NEAR), width(OUTSIDE)


def mnist(seed, start):
    split = load_split(Data(source="mnist", train_rows=20_000, ood=["fashion-mnist"]), 0)
    torch.manual_seed(seed)
    model = pb.BNN(pb.MLP(784, 10, hidden=[300, 300]), pb.LowRank(25), likelihood=pb.Categorical())
    post = pb.fit(model, split.train, pb.VI(guide="singular", init_scale=start), progress=False)
    parts = split.test[0], split.ood["fashion-mnist"]
    return [float(post.predict(x[:2000]).mutual_information.mean()) for x in parts]


def means(measure):
    for start in STARTS:
        columns = zip(*(measure(seed, start) for seed in SEEDS), strict=True)
        yield start, *(f"{statistics.mean(column):.4f}" for column in columns)


if __name__ == "__main__":
    header = ["init_scale", "Inside", "On [0.6, 0.85]", "Outside"]
    print_table(hardware(), header, means(lambda *run: toy(*run, pb.Isotropic())))
    print_table("The paper's settings", header, means(lambda *run: toy(*run, MIXTURE, **PAPER)))
    with mock.patch("pyrobnn.inference.vi.method.scale_speedup", return_value=1.0):
        rows = means(lambda *run: toy(*run, MIXTURE, **PAPER))
        print_table("The same, with one rate for means and scales", header, rows)
    print_table("MNIST", ["init_scale", "Test images", "Fashion-MNIST"], means(mnist))
