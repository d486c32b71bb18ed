"""What one VI step through `fit` costs, in steps of plain momentum SGD, beside Pyro's SVI."""

import argparse
import warnings

import pyro
import torch
from pyro.infer.autoguide import AutoNormal, init_to_value
from samplers import ROWS, Opaque, batches, data, mlp, sgd
from timing import best_times, hardware, print_table

import pyrobnn as pb


def ours(net, x, y, size, steps, prior=None, guide="mean_field"):
    """A whole `fit`: checks and set-up are on the clock."""
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=pb.Categorical())
    method = pb.VI(guide=guide, epochs=steps * size // ROWS, batch_size=size)
    pb.fit(model, (x, y), method, progress=False)


def peer(net, x, y, size, steps):
    """Return a function that takes steps of a built `AutoNormal`, with validation off."""
    model = pb.BNN(net, likelihood=pb.Categorical())
    start = init_to_value(values=model.network.weights)
    pyro.clear_param_store()
    guide = AutoNormal(model, init_loc_fn=start, init_scale=1e-3)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())

    def run():
        with pyro.validation_enabled(False):
            for inputs, labels in batches(x, y, size, steps):
                svi.step(inputs, labels, ROWS)

    return run


def compare(label, net, shape, size, steps, peer_steps, device):
    arguments = (net.to(device), *data(shape, device), size)
    contenders = {
        "sgd": lambda: sgd(*arguments, steps),
        "ours": lambda: ours(*arguments, steps),
        "peer": peer(*arguments, peer_steps),
    }
    if isinstance(net, torch.nn.Sequential):
        contenders["opaque"] = lambda: ours(Opaque(net), *arguments[1:], steps)
    times = best_times(contenders, repeats=2)
    times["peer"] *= steps / peer_steps
    ratios = {name: f"{taken / times['sgd']:.2f}" for name, taken in times.items()}
    step = f"{times['sgd'] / steps * 1e3:.2f} ms"
    return label, step, ratios["ours"], ratios.get("opaque", ""), ratios["peer"]


def low_rank(device):
    arguments = (mlp(784, 1200, 1200, 10).to(device), *data((784,), device), 128, 64)
    ranks = {"4": pb.LowRank(10), "*": pb.LowRank(25)}
    contenders = {
        "dense": lambda: ours(*arguments),
        "factored": lambda: ours(*arguments, ranks, "singular"),
    }
    times = best_times(contenders, repeats=2, warm_up=False)
    steps = (f"{taken / arguments[-1] * 1e3:.1f} ms" for taken in times.values())
    return "784-1200-1200-10, 128", *steps, f"{times['dense'] / times['factored']:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = [
        compare("8-50-50-10, 32", mlp(8, 50, 50, 10), (8,), 32, 1024, 64, device),
        compare("784-256-256-10, 128", mlp(784, 256, 256, 10), (784,), 128, 256, 32, device),
        compare("LeNet, 128", pb.LeNet(), (1, 28, 28), 128, 160, 16, device),
    ]
    header = ["Network, batch", "SGD step", "pyrobnn", "through autograd", "Pyro"]
    print_table(f"One mean-field step in SGD steps ({hardware(device)})", header, rows)
    header = ["Network, batch", "Mean-field step", "Rank-25 step", "Times faster"]
    print_table(f"Ranks 25, 25 and 10 ({hardware(device)})", header, [low_rank(device)])


if __name__ == "__main__":
    main()
