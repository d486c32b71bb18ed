"""How fast samplers mix on concrete, and what a step on a hand-written Pyro model costs.

Every sampler gets an 8-50-1 ReLU network, four chains and one core. It starts from the end of a
warm MCLMC run, tunes itself off the clock, and is then timed for `--seconds`.
"""

import argparse
import dataclasses
import math
import os
import time
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from timing import best_times, hardware, print_table

import pyrobnn as pb
from pyrobnn import arviz_compat
from pyrobnn.inference.mcmc.chains import Chains
from pyrobnn.study.datasets import Data, load_split

SHAPES = {"hidden.0.weight": (50, 8), "hidden.0.bias": (50,), "output.weight": (1, 50)}
SHAPES |= {"output.bias": (1,), "noise_scale": (1,)}
SCALES = np.repeat([1.0, 0.4, 2.0], [450, 51, 1])  # of the priors, the last on the log noise
CENTERS = np.repeat([0.0, -1.0], [501, 1])


def network(z, x):
    hidden = x @ z[:400].reshape(50, 8).T + z[400:450]
    return (hidden.relu() if isinstance(x, torch.Tensor) else hidden.clip(0)) @ z[450:500] + z[500]


def flat(draws):
    parts = [draws[name].flatten(2) for name in SHAPES]
    return torch.cat([*parts[:-1], parts[-1].log()], 2)


def ours(model, data, warm, seconds, kind, **settings):
    """Return draws, and the seconds that they took after the warm-up."""
    advance, spent = Chains.advance, [0.0]

    def timed(chains):
        is_kept, started = chains.steps >= chains.warmup, time.perf_counter()
        stats = advance(chains)
        spent[0] += is_kept * (time.perf_counter() - started)
        return stats

    def run(spacing, warmup):
        spent[0], sizes = 0.0, {"steps_per_sample": spacing, "warmup_steps": warmup}
        method = kind(num_chains=4, num_samples=500, **sizes, **settings)
        return pb.fit(model, data, method, init=warm, progress=False)

    Chains.advance = timed
    try:
        run(2, 50)
        spacing = math.ceil(2 * seconds / spent[0])
        return flat(run(spacing, 5000 // spacing).draws), spent[0]
    finally:
        Chains.advance = advance


def pyro_nuts(data, starts, variances, seconds, depth):
    """Pyro's kernel on a compiled potential, with the mass that suits it best."""
    (x, y), (scales, centers) = data, (torch.tensor(a).float() for a in (SCALES, CENTERS))

    def potential(z):
        misfit = (network(z, x) - y).square().sum() * (-2 * z[-1]).exp()
        return 0.5 * (misfit + ((z - centers) / scales).square().sum()) + len(y) * z[-1]

    compiled, chains, spent = torch.jit.trace(potential, starts[0]), [], 0.0
    for start in starts:
        options = {"max_tree_depth": depth, "adapt_mass_matrix": False, "step_size": 0.01}
        kernel = pyro.infer.NUTS(potential_fn=lambda p: compiled(p["z"]), **options)
        kernel.initial_params = params = {"z": start}
        kernel.setup(warmup := 2**13 // 2**depth)
        kernel.mass_matrix_adapter.inverse_mass_matrix = {("z",): variances}
        for _ in range(warmup):
            params = kernel.sample(params)
        started, draws = time.perf_counter(), []
        while time.perf_counter() - started < seconds / len(starts):
            draws.append((params := kernel.sample(params))["z"].detach())
        chains.append(torch.stack(draws))
        spent += time.perf_counter() - started
    return torch.stack([chain[: min(map(len, chains))] for chain in chains]), spent


def blackjax_mclmc(data, starts, seconds, integrator, variance):
    import blackjax
    import jax
    import jax.numpy as jnp

    x, y = (jnp.asarray(part.numpy()) for part in data)

    def log_density(z):
        misfit = jnp.square(network(z, x) - y).sum() * jnp.exp(-2 * z[-1])
        return -0.5 * (misfit + jnp.square((z - CENTERS) / SCALES).sum()) - len(y) * z[-1]

    kernel = blackjax.mcmc.mclmc.build_kernel(getattr(blackjax.mcmc.integrators, integrator))

    def tune(start, key):
        state = blackjax.mcmc.mclmc.init(start, log_density, key)
        options = {"logdensity_fn": log_density, "desired_energy_var": variance}
        return blackjax.mclmc_find_L_and_step_size(kernel, 15_000, state, key, **options)[:2]

    @jax.jit
    def draw(state, tuned, key, steps):
        def step(at, state):
            settings = tuned.inverse_mass_matrix, tuned.L, tuned.step_size
            return kernel(jax.random.fold_in(key, at), state, log_density, *settings)[0]

        return jax.lax.fori_loop(0, steps, step, state)

    keys = jax.random.split(jax.random.key(0), len(starts))
    states, tuned = map(list, zip(*map(tune, jnp.asarray(starts.numpy()), keys), strict=True))
    draw(states[0], tuned[0], keys[0], 1).position.block_until_ready()
    started, draws = time.perf_counter(), []
    while time.perf_counter() - started < seconds:
        for at, key in enumerate(keys):
            states[at] = draw(states[at], tuned[at], jax.random.fold_in(key, len(draws)), 100)
        draws.append(np.stack([state.position for state in states]))
    return torch.tensor(np.stack(draws, 1)), time.perf_counter() - started


def mixing(draws, x):
    """Return the 90th percentile of R-hat, and the median and 10th percentile of the bulk ESS."""
    outputs = torch.stack([torch.stack([network(z, x) for z in chain]) for chain in draws])
    rhat, ess, _ = arviz_compat.convergence(outputs.numpy())
    return np.quantile(rhat, 0.9), np.median(ess), np.quantile(ess, 0.1)


def concrete():
    split = load_split(Data(source="concrete"), 0)
    table = dataclasses.replace(split.preprocessing, warp=None)
    torch.manual_seed(0)
    model = pb.BNN(pb.MLP(8, 1, hidden=[50]), likelihood=pb.Gaussian())
    data = table.inputs(split.train[0]).float(), table.targets(split.train[1]).float()
    return model, data, table.inputs(split.test[0]).float()


def samplers(seconds):
    model, data, x = concrete()
    warm = pb.fit(model, data, pb.MCLMC(num_samples=100), progress=False)
    starts = flat(warm.draws)[:, -1]
    # Inverse squared gradients, by layer: the draws' own variances would make the step shorter.
    variances = torch.tensor(np.repeat([1.0, 0.02, 1.0], [450, 51, 1])).float()
    contenders = {
        "`MCLMC()`": lambda: ours(model, data, warm, seconds, pb.MCLMC),
        "`SGHMC()`, full batch": lambda: ours(
            model, data, warm, seconds, pb.SGHMC, batch_size=len(data[1])
        ),
        "Pyro's NUTS, compiled": lambda: pyro_nuts(data, starts, variances, seconds, 8),
        "BlackJAX, its defaults": lambda: blackjax_mclmc(
            data, starts, seconds, "isokinetic_mclachlan", 5e-4
        ),
        "BlackJAX, Verlet, variance 0.01": lambda: blackjax_mclmc(
            data, starts, seconds, "isokinetic_velocity_verlet", 0.01
        ),
    }

    def rows():
        for name, run in contenders.items():
            draws, spent = run()
            rhat, median, low = mixing(draws, x)
            yield name, f"{median / spent:.2f}", f"{low / spent:.2f}", f"{rhat:.2f}"

    header = ["Sampler", "ESS a second, median", "10th percentile", "R-hat"]
    print_table(f"Predictions on the test rows, after {seconds} s", header, rows())


def budget():
    model, data, x = concrete()
    post = pb.fit(model, data, time_budget=120, progress=False)
    rhat = arviz_compat.convergence(post.predictive_draws(x).outputs.numpy())[0]
    row = [post.record.method, f"{post.record.seconds:.0f}"]
    row += [f"{value:.3f}" for value in np.quantile(rhat, [0.5, 0.9, 1])]
    print_table("time_budget=120", ["Method", "Seconds", "Median R-hat", "90%", "Worst"], [row])


def steps():
    effect = pb.RandomNetwork(pb.MLP(8, 1, hidden=[50]))

    def model(x, group, y=None):
        spread, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("spread", "noise"))
        with pyro.plate("group", 20):
            level = pyro.sample("level", dist.Normal(0.0, spread))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(effect(x).squeeze(-1) + level[group], noise), obs=y)

    x, y = (torch.randn(1000, 8), torch.randint(20, (1000,))), torch.randn(1000)
    guide = pyro.infer.autoguide.AutoNormal(model)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    sizes = {"num_chains": 1, "num_samples": 190, "warmup_steps": 0, "steps_per_sample": 50}
    methods = {
        "VI": pb.VI(epochs=9500),
        "MAP": pb.MAP(epochs=9500),
        "MCLMC": pb.MCLMC(**sizes | {"num_samples": 150, "warmup_steps": 30}),
    }
    with pyro.validation_enabled(False):
        peer = best_times({"svi": lambda: [svi.step(*x, y) for _ in range(100)]})["svi"] / 100
    records = {
        name: pb.fit(model, (x, y), one, progress=False).record for name, one in methods.items()
    }
    each = {name: record.seconds / record.gradient_steps for name, record in records.items()}
    rows = [(name, f"{1000 * step:.2f}", f"{step / peer:.2f}") for name, step in each.items()]
    title = f"A network with group levels, whole fits; Pyro's SVI step takes {1000 * peer:.1f} ms"
    print_table(title, ["Method", "ms a step", "In SVI steps"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["samplers", "budget", "steps"])
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if hasattr(os, "sched_setaffinity"):  # XLA would take every core
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print(hardware())
    parts = {"samplers": lambda: samplers(options.seconds), "budget": budget, "steps": steps}
    for part in options.parts:
        parts[part]()
