"""Laplace on LeNet and MNIST beside laplace-torch, and what a sweep costs on ResNet18.

Timings do not depend on the weights' values, so the networks are not trained. Our side is always a
whole `fit` or `predict` call. The peer gets its fastest batch size, found first on fewer rows.
"""

import argparse
import warnings

import torch
from timing import best_times, hardware, print_table
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.datasets.shifts import rotate

PRIOR = pb.Isotropic(1.0)


def ours(net, data, structure, prior=PRIOR):
    model = pb.BNN(net, prior, likelihood=pb.Categorical())
    return pb.fit(model, data, pb.Laplace(structure=structure), pretrained=True, progress=False)


class Batches(DataLoader):
    """Slices in place of row-by-row collation, which would slow the peer."""

    def __iter__(self):
        return zip(*(part.split(self.batch_size) for part in self.dataset.tensors), strict=True)


def peer(net, data, structure, subset, size):
    from laplace import Laplace

    fitted = Laplace(net, "classification", subset, structure, prior_precision=1.0)
    fitted.fit(Batches(TensorDataset(*data), size))
    return fitted


def forward(net, x, size):
    with torch.no_grad():
        for batch in x.split(size):
            net(batch)


def fastest(run, sizes):
    times = best_times({size: lambda size=size: run(size) for size in sizes}, repeats=1)
    return min(times, key=times.get)


def head(data, rows):
    return data[0][:rows], data[1][:rows]


def against_peer(label, mine, theirs, sizes, rows, trial_rows):
    size = fastest(lambda size: theirs(trial_rows, size), sizes)
    times = best_times({"ours": lambda: mine(rows), "peer": lambda: theirs(rows, size)}, repeats=2)
    seconds = f"{times['ours']:.2f} s", f"{times['peer']:.2f} s (batch {size})"
    return label, f"{rows:,}", *seconds, f"{times['peer'] / times['ours']:.1f}×"


def lenet(train, test, device):
    net, large = pb.LeNet().to(device).eval(), device != "cpu"
    mine, theirs = (
        ours(net, head(train, 2000), "kron"),
        peer(net, head(train, 2000), "kron", "all", 500),
    )
    small_sizes = (16, 64, 256) if large else (2, 4, 8, 32)
    rows = [
        against_peer(
            "Kronecker prediction",
            lambda rows: mine.predict(test[0][:rows]),
            lambda rows, size: [theirs(x) for x in test[0][:rows].split(size)],
            small_sizes,
            1000,
            256 if large else 64,
        ),
        against_peer(
            "Kronecker fit, exact curvature",
            lambda rows: ours(net, head(train, rows), "kron"),
            lambda rows, size: peer(net, head(train, rows), "kron", "all", size),
            (1000, 4000) if large else (125, 250, 500, 1000),
            8000,
            4000 if large else 1000,
        ),
        against_peer(
            "Diagonal fit",
            lambda rows: ours(net, head(train, rows), "diag"),
            lambda rows, size: peer(net, head(train, rows), "diag", "all", size),
            small_sizes,
            2000,
            256 if large else 64,
        ),
    ]
    header = ["All weights", "Rows", "pyrobnn", "laplace-torch", "Speed-up"]
    print_table(f"LeNet on MNIST ({hardware(device)})", header, rows)

    sizes = (2000, 10_000) if large else (125, 250, 500, 1000)
    size = fastest(lambda size: forward(net, train[0][:10_000], size), sizes)
    peer_size = fastest(
        lambda size: peer(net, head(train, 4000), "kron", "last_layer", size), sizes
    )
    times = best_times(
        {
            "forward": lambda: forward(net, train[0], size),
            "pyrobnn, prior given": lambda: ours(net, train, "kron", pb.LastLayer(PRIOR)),
            "pyrobnn, prior tuned": lambda: ours(net, train, "kron", pb.LastLayer()),
            "laplace-torch, prior given": lambda: peer(net, train, "kron", "last_layer", peer_size),
        },
        repeats=2,
    )
    floor = times.pop("forward")
    rows = [(name, f"{taken:.2f} s", f"{taken / floor:.2f}") for name, taken in times.items()]
    title = f"Last-layer fit on 60,000 rows (a forward pass takes {floor:.2f} s)"
    print_table(title, ["Library", "Time", "Forward passes"], rows)


def sweep(train, test, device):
    net = pb.ResNet18(in_channels=1, num_classes=10).to(device).eval()
    if device == "cpu":  # a tenth of the study's rows, in its proportions
        train, test = head(train, 6000), head(test, 1000)
    angles = (0, 5, 15, 30, 45, 60, 90, 120, 160, 180)
    tests = {angle: (rotate(test[0], angle), test[1]) for angle in angles}
    grid = {
        "prior_precision": [1e-6, 1e-4, 1e-2, 1, 10, 100],
        "structure": ["diag", "kron"],
        "link": ["probit", "bridge"],
        "likelihood_temperature": [0.1, 0.5, 1],
    }
    model = pb.BNN(net, pb.LastLayer(), likelihood=pb.Categorical())
    every = torch.cat([train[0], *(x for x, _ in tests.values())])
    size = fastest(lambda size: forward(net, every[:1000], size), (125, 250, 1000))
    runs = {
        "forward": lambda: forward(net, every, size),
        "sweep": lambda: pb.diagnostics.sweep(model, train, tests, grid, progress=False),
    }
    times = best_times(runs, repeats=1, warm_up=False)
    row = f"{len(every):,}", *(f"{taken:.1f} s" for taken in times.values())
    header = ["Rows", "Forward pass", "Sweep", "Ratio"]
    ratio = f"{times['sweep'] / times['forward']:.2f}"
    print_table("The 72-setting sweep on ResNet18", header, [(*row, ratio)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=["lenet", "sweep"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    split = load_split(Data(source="mnist"), 0)
    train, test = (
        [part.to(arguments.device) for part in pair] for pair in (split.train, split.test)
    )
    for part in (lenet, sweep):
        if arguments.only in (None, part.__name__):
            part(train, test, arguments.device)


if __name__ == "__main__":
    main()
