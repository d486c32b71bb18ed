"""A network for one effect, beside a level for each group, under three samplers.

    python examples/group_levels.py

It writes out/group-levels/report.html, and the table that examples/toml/ reads.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyrobnn as pb

FARMS = [f"farm {letter}" for letter in "ABCDEFGHIJKL"]


def harvests(rows, seed=0):
    """Make up yields that peak at middling rain, on farms that differ by about 0.8."""
    random = np.random.default_rng(seed)
    rain, farm = random.uniform(-2, 2, rows), random.integers(len(FARMS), size=rows)
    levels = random.normal(0, 0.8, len(FARMS))
    harvest = 2 * np.exp(-(rain**2)) + levels[farm] + random.normal(0, 0.3, rows)
    return pd.DataFrame({"rain": rain, "farm": np.array(FARMS)[farm], "harvest": harvest})


def as_data(table):
    rain, farm = table[["rain"]].to_numpy("float32"), table["farm"].map(FARMS.index).to_numpy()
    return (rain, farm), table["harvest"].to_numpy("float32")


torch.manual_seed(0)
effect = pb.RandomNetwork(pb.MLP(1, 1, hidden=[8], activation="tanh"), name="effect")


def model(rain, farm, y=None):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("farm", len(FARMS)):
        level = pyro.sample("level", dist.Normal(0.0, spread))
    with pyro.plate("rows", len(rain)):
        pyro.sample("y", dist.Normal(effect(rain).squeeze(-1) + level[farm], noise), obs=y)


def main(out=Path("out", "group-levels"), draws=250):
    table = harvests(400)
    train, test = as_data(table[:300]), as_data(table[300:])
    methods = {
        "mclmc": pb.MCLMC(num_samples=draws),
        "sghmc": pb.SGHMC(num_samples=draws, steps_per_sample=40),
        "nuts": pb.MCMC(pyro.infer.NUTS, draws // 2, 2, draws // 2, options={"max_tree_depth": 5}),
    }
    posts = {name: pb.fit(model, train, method) for name, method in methods.items()}
    out.mkdir(parents=True, exist_ok=True)
    table.to_csv(out / "harvests.csv", index=False)
    report = pb.diagnostics.report(posts, test, out / "report.html", train=train)
    print(*report.verdict, f"Report: {out / 'report.html'}", sep="\n")


if __name__ == "__main__":
    main()
