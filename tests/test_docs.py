"""Every Python example in the README and the manual runs, with its fits cut short."""

import dataclasses
from collections import OrderedDict
from contextlib import nullcontext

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
from tests.manual import ROOT, examples
from tests.pyro_models import unrecorded

PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := examples(page))
}
STANDING_ALONE = ("README.md", "tutorial.md", "predict-a-table.md", "trained-networks.md")
STANDING_ALONE += ("pyro-models.md", "large-models.md", "serving.md", "long-runs.md")
SHORT = {"epochs": 20, "num_samples": 8, "warmup_steps": 2, "steps_per_sample": 2, "num_steps": 1}
SHORT |= {"size": 2, "num_chains": 2, "max_tree_depth": 2, "patience": None, "time_budget": None}
CLASSIFIERS = ("laplace.md", "from-laplace-torch.md", "px-sghmc.md", "laplace-diffusion.md")
CLASSIFIERS += ("vi.md", "continual.md", "learned-priors.md", "certificates.md", "ivon.md")


def shortened(method):
    fields = {name: getattr(method, name) for name in vars(method) if name != "name"}
    inner = {name: shortened(one) for name, one in fields.items() if isinstance(one, Method)}
    return dataclasses.replace(method, **inner, **{k: v for k, v in SHORT.items() if k in fields})


def what_the_reader_has(page):
    """The names that a page's examples take for granted."""
    if page in STANDING_ALONE:
        return {}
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


def use_tiny_downloads(monkeypatch):
    """Stand in for the two models and their tokenizer, with the same architectures."""
    transformers, _ = map(pytest.importorskip, ("transformers", "peft"))
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<end>", "The", "was", ".", "film", "plot", "dull", "fine", "awful", "great"]
    splitter = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "."))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = {"eos_token": "<end>", "pad_token": "<end>"}
    sizes = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    stand_ins = {
        "Tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **ends),
        "ModelForSequenceClassification": transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig(hidden_dim=16, **sizes)
        ),
        "ModelForCausalLM": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    }
    for name, made in stand_ins.items():
        loader = getattr(transformers, f"Auto{name}")
        monkeypatch.setattr(loader, "from_pretrained", lambda *_, made=made, **__: made)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run, mcmc = fitting._run, pyro.infer.MCMC

    def run_briefly(problem, method, time_budget, progress):
        return run(problem, shortened(method or fitting.choose(problem, None)[0]), None, False)

    def few_draws(kernel, **options):
        return mcmc(kernel, **options | {"num_samples": 4, "warmup_steps": 0})

    monkeypatch.setattr(fitting, "_run", run_briefly)
    monkeypatch.setattr(pyro.infer, "MCMC", few_draws)
    if page == "large-models.md":
        use_tiny_downloads(monkeypatch)
    if page == "serving.md":
        pytest.importorskip("botorch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diagnostics").mkdir()
    stand_in = 'data = ["diabetes"]\nmethods = ["map"]\nreport = false'
    (tmp_path / "diagnostics" / "concrete.toml").write_text(stand_in)
    names = what_the_reader_has(page) | {"__name__": "__main__"}
    names |= {"range": lambda count: range(min(count, 5))}
    # Only that page's Laplace takes enough steps to pay for recording its model.
    tracing = nullcontext() if page == "pyro-models.md" else unrecorded()
    with pyro.get_param_store().scope(), tracing:
        for number, block in enumerate(PAGES[page], 1):
            exec(compile(block, f"example {number} of {page}", "exec"), names)
