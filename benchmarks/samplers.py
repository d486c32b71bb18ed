"""What one SGHMC step through `fit` costs, in steps of plain momentum SGD, beside posteriors."""

import argparse
import copy
import itertools
import warnings

import torch
from timing import best_times, hardware, print_table
from torch import nn

import pyrobnn as pb

ROWS = 4096


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in itertools.pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


class Opaque(nn.Module):
    """Hides a network's structure, so that its gradients must come from autograd."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def batches(x, y, size, steps):
    while steps > 0:
        for rows in torch.randperm(len(y), device=y.device).split(size)[:steps]:
            yield x.index_select(0, rows), y.index_select(0, rows)
        steps -= len(y) // size


def sgd(net, x, y, size, steps):
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    for inputs, labels in batches(x, y, size, steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()


def peer(net, x, y, size, steps):
    import posteriors

    def log_posterior(weights, batch):
        logits = torch.func.functional_call(net, weights, batch[0])
        prior = sum(weight.square().sum() for weight in weights.values()) / (2 * len(y))
        return -nn.functional.cross_entropy(logits, batch[1]) - prior, torch.empty(0)

    sampler = posteriors.sgmcmc.sghmc.build(log_posterior, lr=1e-2, alpha=1, temperature=1 / len(y))
    state = sampler.init({name: p.detach().clone() for name, p in net.named_parameters()})
    for batch in batches(x, y, size, steps):
        state, _ = sampler.update(state, batch, inplace=True)


def ours(net, x, y, size, steps, chains=1):
    """A whole `fit`: checks, set-up and stored draws are all on the clock."""
    model = pb.BNN(net, likelihood=pb.Categorical())
    settings = {"batch_size": size, "step_size": 1e-4, "friction": 100.0, "num_chains": chains}
    length = min(steps, 100)
    method = pb.SGHMC(
        num_samples=steps // length, warmup_steps=0, steps_per_sample=length, **settings
    )
    pb.fit(model, (x, y), method, progress=False)


def data(shape, device):
    return torch.rand(ROWS, *shape, device=device), torch.randint(10, (ROWS,), device=device)


def compare(label, net, shape, size, steps, device, chains=1):
    arguments = (net.to(device), *data(shape, device), size, steps)
    contenders = {"sgd": lambda: sgd(*arguments), "ours": lambda: ours(*arguments, chains)}
    if isinstance(net, nn.Sequential):
        contenders["opaque"] = lambda: ours(Opaque(net), *arguments[1:], chains)
    if chains == 1:
        contenders["peer"] = lambda: peer(*arguments)
    times = best_times(contenders)
    ratios = {name: f"{taken / times['sgd'] / chains:.2f}" for name, taken in times.items()}
    step = f"{times['sgd'] / steps * 1e3:.2f} ms"
    return label, step, ratios["ours"], ratios.get("opaque", ""), ratios.get("peer", "")


def expansion(device):
    """Single steps of the two kernels take turns, since one step lasts long enough to time."""
    net, batch = pb.ResNet20().to(device), data((3, 32, 32), device)
    settings = {"step_size": 1e-4, "friction": 100.0, "batch_size": 128, "steps_per_sample": 1}
    plain, expanded = (
        pb.BNN(net, prior, likelihood=pb.Categorical()) for prior in (pb.Isotropic(), pb.Expanded())
    )
    kernels = {
        "plain": pb.inference.SGHMCKernel(plain, **settings),
        "px": pb.inference.PXSGHMCKernel(expanded, expansion_friction=1.0, **settings),
    }
    for kernel in kernels.values():
        kernel.setup(0, *batch)
    times = best_times(
        {name: kernel.chains.advance for name, kernel in kernels.items()}, repeats=15
    )
    ratio = f"{times['px'] / times['plain']:.2f}"
    return "ResNet20, 128", f"{times['plain'] * 1e3:.0f} ms", ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    small, wide = mlp(8, 50, 50, 10), mlp(784, 256, 256, 10)
    rows = [
        compare("8-50-50-10, 32", small, (8,), 32, 1000, device),
        compare("the same, per chain of 8", small, (8,), 32, 1000, device, chains=8),
        compare("784-256-256-10, 128", wide, (784,), 128, 300, device),
        compare("LeNet, 128", pb.LeNet(), (1, 28, 28), 128, 200, device),
    ]
    header = ["Network, batch", "SGD step", "pyrobnn", "through autograd", "posteriors"]
    print_table(f"One SGHMC step in SGD steps ({hardware(device)})", header, rows)
    header = ["Network, batch", "SGHMC step", "pyrobnn"]
    row = expansion(device)
    print_table(f"One PX-SGHMC step in SGHMC steps ({hardware(device)})", header, [row])


if __name__ == "__main__":
    main()
