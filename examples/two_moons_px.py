"""Does parameter expansion make a chain travel further? Two moons, at the paper's settings.

The two samplers differ in prior, step size and friction, as in the code of Kim et al. (2025), so
this compares two models as well as two samplers. The third run is plain SGHMC with a wider prior
and low friction. It takes a few minutes.
"""

import torch
from sklearn.datasets import make_moons

import pyrobnn as pb

# Nine cosine cycles with a draw at the end of each; the first two are dropped.
CYCLES = {
    "schedule": "cyclical",
    "steps_per_sample": 5000,
    "warmup_steps": 2,
    "num_samples": 7,
    "num_chains": 3,
    "batch_size": 32,
}
EXPANDED = pb.Expanded(scale=0.02**0.5, factor_scale=0.5**0.5)
RUNS = {
    "SGHMC": (pb.Isotropic(0.05**0.5), pb.SGHMC(step_size=3e-4, friction=100, **CYCLES)),
    "PX-SGHMC": (
        EXPANDED,
        pb.PXSGHMC(step_size=1e-4, friction=100, expansion_friction=1, **CYCLES),
    ),
    "SGHMC, retuned": (pb.Isotropic(1.0), pb.SGHMC(step_size=3e-4, friction=1, **CYCLES)),
}


def moons(rows, seed):
    x, y = make_moons(rows, noise=0.25, random_state=seed)
    x = (x - [0.5, 0.25]) / [0.9, 0.55]  # about standardised
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y)


def measure(post, test):
    """Return distance, relative distance, ambiguity, NLL and top singular value, per chain."""
    stats = pb.diagnostics.to_arviz(post, test).sample_stats
    tops = stats[[name for name in stats if name.startswith("largest")]].to_array()
    logits = post.predictive_draws(test[0]).outputs  # (chain, draw, row, class)
    ambiguity = logits.logsumexp(-1).mean(1) - logits.mean(1).logsumexp(-1)
    nll = stats["running_nll"][:, -1]
    found = stats["distance"], stats["relative_distance"], ambiguity, nll, tops.max("variable")
    return [float(values.mean()) for values in found]


def main():
    torch.manual_seed(0)
    net = pb.MLP(2, 2, hidden=[8, 8], activation="silu")
    for layer in [*net.hidden, net.output]:  # He's start, as torch's own is very small
        torch.nn.init.kaiming_normal_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    train, test = moons(256, 0), moons(1000, 1)
    header = ["distance", "relative", "ambiguity", "NLL", "top s.v."]
    print(f"{'mean of 3 chains':20}" + "".join(f"{name:>11}" for name in header))
    for name, (prior, method) in RUNS.items():
        model = pb.BNN(net, prior, likelihood=pb.Categorical())
        post = pb.fit(model, train, method, pretrained=True)  # every chain starts at `net`
        print(f"{name:20}" + "".join(f"{value:11.3f}" for value in measure(post, test)), flush=True)


if __name__ == "__main__":
    main()
