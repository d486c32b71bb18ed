"""Every Python example in the README and the manual runs, with its fits cut short."""

import dataclasses
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.inference import fitting
from pyrobnn.inference.method import Method
from tests.pyro_models import unrecorded

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))
}
SHORT = {"epochs": 20, "num_samples": 8, "warmup_steps": 2, "steps_per_sample": 2, "num_steps": 1}
SHORT |= {"size": 2, "num_chains": 2, "max_tree_depth": 2, "patience": None, "time_budget": None}
CLASSIFIERS = ("laplace.md", "from-laplace-torch.md", "px-sghmc.md", "laplace-diffusion.md")
CLASSIFIERS += (
    "vi.md",
    "continual.md",
    "learned-priors.md",
    "certificates.md",
    "trained-networks.md",
)


def shortened(method):
    fields = {name: getattr(method, name) for name in vars(method) if name != "name"}
    inner = {name: shortened(one) for name, one in fields.items() if isinstance(one, Method)}
    return dataclasses.replace(method, **inner, **{k: v for k, v in SHORT.items() if k in fields})


def what_the_reader_has(page):
    """The names that a page's examples take for granted."""
    classes = page in CLASSIFIERS

    def rows(count):
        x = torch.randn(count, 1, 2, 2) if page == "diagnostics.md" else torch.randn(count, 4)
        flat = x.flatten(1)
        return x, flat[:, :3].argmax(1) if classes else flat[:, 0].sin() + torch.randn(count) / 9

    def network(outputs):
        layers = {"flat": nn.Flatten(), "hidden": nn.Linear(4, 16), "tanh": nn.Tanh()}
        return nn.Sequential(OrderedDict(layers, fc=nn.Linear(16, outputs)))

    (x, y), frame = rows(60), pd.DataFrame({"size": np.arange(40.0), "kind": ["a", "b"] * 20})
    net, labels = network(3 if classes else 1), torch.arange(60) % 3
    model = pb.BNN(net, likelihood=pb.Categorical() if classes else pb.Gaussian())
    digits = DataLoader(TensorDataset(torch.randn(4, 784), torch.arange(4)), 4)

    def my_model(x, y):
        weight = pyro.sample("weight", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(weight * x[:, 0], 1.0).to_event(1), obs=y)

    names = {"pb": pb, "torch": torch, "nn": nn, "pyro": pyro, "dist": pyro.distributions}
    names |= {"dataclass": dataclasses.dataclass, "my_model": my_model}
    names |= {"net": net, "trained_net": network(3), "model": model, "loader": digits}
    names |= {"x": x, "y": y, "x_new": rows(5)[0], "counts": y.abs().float().round()}
    names |= {"x_train": x, "y_train": labels, "x_test": rows(60)[0], "y_test": labels}
    names |= dict(zip(("x_valid", "y_valid"), rows(40), strict=True))
    names |= {name: rows(40) for name in ("train", "valid", "test", "held_out", "data")}
    names |= {f"{n}_{part}": rows(40) for n in ("first", "second") for part in ("task", "half")}
    names |= {"tasks": [rows(40), rows(40)]}
    names |= {"frame": frame, "new_frame": frame, "target": frame["size"] ** 0.5}
    return names | {"post": pb.fit(model, (x, y), pb.MAP(), progress=False)}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run, mcmc = fitting._run, pyro.infer.MCMC

    def run_briefly(problem, method, time_budget, progress):
        return run(problem, shortened(method or fitting.choose(problem, None)[0]), None, False)

    def few_draws(kernel, **options):
        return mcmc(kernel, **options | {"num_samples": 4, "warmup_steps": 0})

    monkeypatch.setattr(fitting, "_run", run_briefly)
    monkeypatch.setattr(pyro.infer, "MCMC", few_draws)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diagnostics").mkdir()
    stand_in = 'data = ["diabetes"]\nmethods = ["map"]\nreport = false'
    (tmp_path / "diagnostics" / "concrete.toml").write_text(stand_in)
    names = what_the_reader_has(page) | {"__name__": "__main__"}
    names |= {"range": lambda count: range(min(count, 5))}
    with pyro.get_param_store().scope(), unrecorded():
        for number, block in enumerate(PAGES[page], 1):
            exec(compile(block, f"example {number} of {page}", "exec"), names)
