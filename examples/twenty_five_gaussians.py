"""What parameter expansion does to a mixture of 25 Gaussians, which has no data and no network.

Plain HMC samples x. The expanded sampler samples x = P Q v, with N(0, 1/2) entries in the 2 × 2
factors and a flat prior on v. Both start at the centre, and the script counts the modes that each
chain visits. All chains run as one batch, so HMC is written out here.
"""

import argparse

import torch
from matplotlib.figure import Figure

CHAINS, DRAWS, LEAPFROG_STEPS = 8, 2000, 10
MEANS = torch.cartesian_prod(*[torch.arange(-4.0, 5, 2)] * 2)
# (variance of a component, expanded, step size)
RUNS = [(variance, *run) for variance in (0.03, 0.1) for run in ((0, 0.05), (1, 0.05), (0, 0.2))]


def point(state):
    """Map (chains, 2) or (chains, 10) to x."""
    if state.shape[1] == 2:
        return state
    p, q = state[:, 2:].reshape(-1, 2, 2, 2).unbind(1)
    return (p @ q @ state[:, :2, None]).squeeze(-1)


@torch.enable_grad()
def energy(state, variance):
    """Return the potential and its gradient."""
    state = state.detach().requires_grad_()
    squares = (point(state)[:, None] - MEANS).square().sum(-1)
    potential = state[:, 2:].square().sum(1) - (squares / (-2 * variance)).logsumexp(1)
    return potential.detach(), torch.autograd.grad(potential.sum(), state)[0]


def sample(variance, expanded, step_size):
    """Return (draws, chains, 2) and the share of proposals that were accepted."""
    start = [0.0, 0.0] + [1.0, 0.0, 0.0, 1.0] * 2 * expanded
    state, draws, accepted = torch.tensor(start).repeat(CHAINS, 1), [], 0.0
    potential, slope = energy(state, variance)
    for _ in range(DRAWS):
        momentum, moved, new_slope = torch.randn_like(state), state, slope
        before = potential + momentum.square().sum(1) / 2
        for _ in range(LEAPFROG_STEPS):
            momentum = momentum - step_size / 2 * new_slope
            moved = moved + step_size * momentum
            new, new_slope = energy(moved, variance)
            momentum = momentum - step_size / 2 * new_slope
        keep = torch.rand(CHAINS).log() < before - new - momentum.square().sum(1) / 2
        state, slope = moved.where(keep[:, None], state), new_slope.where(keep[:, None], slope)
        potential = new.where(keep, potential)
        accepted += float(keep.float().mean()) / DRAWS
        draws.append(point(state))
    return torch.stack(draws), accepted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="twenty-five-gaussians.png")
    out = parser.parse_args().out
    torch.manual_seed(0)
    figure = Figure(figsize=(8, 5.9), layout="constrained")
    axes = figure.subplots(2, 3, sharex=True, sharey=True)
    for ax, (variance, expanded, step_size) in zip(axes.flat, RUNS, strict=True):
        draws, accepted = sample(variance, expanded, step_size)
        nearest = (draws[..., None, :] - MEANS).square().sum(-1).argmin(-1)
        counts = [len(chain.unique()) for chain in nearest.T]
        name = f"{'Expanded' if expanded else 'Plain'}, step {step_size}"
        found = f"modes per chain: {' to '.join(map(str, sorted({min(counts), max(counts)})))}"
        print(f"variance {variance}, {name}: {found}, {accepted:.0%} accepted", flush=True)
        ax.scatter(*draws[::2].flatten(0, 1).T, s=1, color="#2f6fde", linewidths=0)
        ax.scatter(*MEANS.T, s=14, marker="+", color="#1d2433", linewidths=0.7)
        ax.set(xlim=(-5.5, 5.5), ylim=(-5.5, 5.5), aspect="equal", xticks=[], yticks=[])
        ax.set_title(f"{name}\n{found}", fontsize=10)
        if ax in axes[:, 0]:
            ax.set_ylabel(f"Component variance {variance}")
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    main()
