"""A user's script, which test_scale.py starts under torchrun."""

import atexit
import gc
import os
import sys
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import pyrobnn as pb
from pyrobnn import study
from tests.problems import classification

METHODS = {
    "laplace full": pb.Laplace(structure="full"),
    "laplace kron": pb.Laplace(structure="kron"),
    "laplace diag": pb.Laplace(structure="diag"),
    "laplace lowrank": pb.Laplace(structure="lowrank", rank=5),
    "sghmc": pb.SGHMC(num_chains=4, num_samples=3, warmup_steps=1, steps_per_sample=3),
    "ensemble": pb.Ensemble(method=pb.MAP(epochs=30), size=2),
    "batches map": pb.MAP(epochs=3, batch_size=33),
    "batches vi": pb.VI(epochs=3, batch_size=32),
    "batches ivon": pb.IVON(epochs=3, batch_size=32),
    "batches chain": pb.SGHMC(
        num_chains=1, num_samples=3, warmup_steps=2, steps_per_sample=9, batch_size=32
    ),
}
STUDY = """
seeds = [0, 1]
[[models]]
name = "mlp"
net = { type = "MLP", hidden = [4] }
[[data]]
source = "wine-cultivars"
[[methods]]
name = "map"
method = { type = "MAP", epochs = 5 }
"""


class Counter(nn.Tanh):
    rows, broken = 0, False

    def forward(self, x):
        if Counter.broken and torch.is_grad_enabled() and len(x) > 3:
            raise ValueError("broken")
        Counter.rows += len(x)
        return x.tanh()


def model_of(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 5), Counter(), nn.Linear(5, 3)).double()
    return pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Categorical())


def outcome(name, seed):
    """Return a fit's tensors, and the rows that went through the network in this process."""
    x, y = classification(301)
    data = Subset(TensorDataset(x, y), range(301)) if name == "sghmc" else (x, y)  # looped chains
    Counter.rows = 0
    post = pb.fit(model_of(seed), data, METHODS[name], pretrained="laplace" in name)
    rows, found = Counter.rows, {"probs": post.predict(x[:9]).probs}
    if "laplace" in name:
        found["evidence"] = torch.tensor(float(post.log_evidence), dtype=torch.float64)
    return found | ({} if "lowrank" in name else post.state()[1]), rows


def own_loop(rank, ranks):
    """Train with IVON under DistributedDataParallel, or alone."""
    (x, y), net = classification(40), model_of(0).network.module.requires_grad_()
    optimizer = pb.optim.IVON(net.parameters(), num_data=40, num_steps=20)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        net = nn.parallel.DistributedDataParallel(net)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rank::ranks].double()), y[rank::ranks]).backward()
        optimizer.step()
    state = optimizer.posterior(net, likelihood=pb.Categorical()).state()[1]
    if ranks > 1:
        del net
        gc.collect()
        torch.distributed.destroy_process_group()
    return state


def run_study(folder):
    file = folder / f"study-{os.getpid()}" / "shared.toml"
    file.parent.mkdir()
    file.write_text(STUDY)
    study.run_study(study.read_study(file), folder / "out")


def scores(folder):
    return pd.read_csv(folder / "out" / "results.csv")[["seed", "nll", "accuracy"]]


def error_of(*arguments, **options):
    try:
        pb.fit(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"
    return ""


def thread_names():
    return "".join(path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


def main(out):
    rank = int(os.environ["RANK"])
    # Registered first, so it runs after the package's own handler.
    atexit.register(lambda: (out / f"threads-{rank}.txt").write_text(thread_names()))
    found = {name: outcome(name, seed=rank) for name in METHODS}  # as if the net were unseeded
    one = pb.SGHMC(num_chains=1, num_samples=9, warmup_steps=0, steps_per_sample=3, batch_size=8)
    fits = (pb.fit(model_of(0), classification(), one, checkpoint=out / "chain") for _ in range(2))
    found["one chain"] = [post.draws for post in fits]
    found["ddp"] = own_loop(rank, 2)
    found["other data"] = error_of(model_of(0), classification(30 + rank), METHODS["ensemble"])
    Counter.broken = rank == 1
    found["failure"] = error_of(model_of(0), classification(), METHODS["ensemble"])
    found["workers"] = error_of(model_of(0), classification(), METHODS["sghmc"], workers=1 + rank)
    run_study(out)
    found["threads"] = thread_names()
    torch.save(found, out / f"rank-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
