"""The model of examples/group_levels.py, for any table with a group column.

    python examples/group_levels.py
    cd examples/toml
    pyrobnn compare ../../out/group-levels/harvests.csv --target harvest --group farm \\
        --code levels.py --model levels.toml --method mclmc sghmc nuts.toml
"""

import pyro
import pyro.distributions as dist

import pyrobnn as pb


class Levels:
    def __init__(self, in_features, num_groups, hidden=(8,)):
        self.effect = pb.RandomNetwork(pb.MLP(in_features, 1, hidden=hidden, activation="tanh"))
        self.num_groups = num_groups

    def __call__(self, x, group, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("group", self.num_groups):
            level = pyro.sample("level", dist.Normal(0.0, spread))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(self.effect(x).squeeze(-1) + level[group], noise), obs=y)
