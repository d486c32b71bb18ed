"""The cells of docs/compatibility.md, which `python -m tests.compatibility` writes."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyro.distributions as dist
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.checks import bind
from pyrobnn.seeds import seeded
from tests import likelihoods, zoo
from tests.problems import classification, regression, small_net

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"

_MAP = pb.MAP(epochs=2)
_CHAINS = {"num_samples": 2, "num_chains": 2, "warmup_steps": 0, "steps_per_sample": 2}
METHODS = {
    "map": _MAP,
    "laplace": pb.Laplace(training=_MAP),
    "laplace, kron": pb.Laplace(structure="kron", training=_MAP),
    "diffusion": pb.LaplaceDiffusion(num_samples=2, num_steps=1, rank=3, training=_MAP),
    "swag": pb.SWAG(num_samples=2, num_snapshots=2, epochs=1, batch_size=6, lr=0.01, training=_MAP),
    "sghmc": pb.SGHMC(**_CHAINS, step_size=1e-3),
    "px-sghmc": pb.PXSGHMC(**_CHAINS, step_size=1e-3),
    "mclmc": pb.MCLMC(**_CHAINS, step_size=1e-3),
    "nuts": pb.NUTS(num_samples=2, num_chains=1, warmup_steps=0, max_tree_depth=1),
    "vi": pb.VI(epochs=2),
    "low-rank-vi": pb.VI(guide="singular", epochs=2),
    "ivon": pb.IVON(epochs=2),
    "ensemble": pb.Ensemble(method=_MAP, size=2),
}
# Diffusion would tune a scale that is left out by Laplace, whose own cells cover that.
NEEDED_PRIORS = {
    "diffusion": pb.Isotropic(1.0),
    "px-sghmc": pb.Expanded(),
    "low-rank-vi": pb.LowRank(1),
}


@dataclass
class Case:
    """A model's parts and its data. Without a prior, each method gets the one that it needs."""

    net: nn.Module
    likelihood: pb.Likelihood
    data: tuple[Any, torch.Tensor]
    prior: Any = None
    _bound: dict[bool | str, pb.BNN] = field(default_factory=dict)

    def model(self, method):
        prior = self.prior or NEEDED_PRIORS.get(method, pb.Isotropic())
        return pb.BNN(self.net, prior, likelihood=self.likelihood)

    def refusal(self, method):
        """Return what the checks that precede training say against the method, or None."""
        key = self.prior is None and method in NEEDED_PRIORS and method
        try:
            if key not in self._bound:
                model = self.model(method)
                self._bound[key] = bind(model, model.rows(self.data))[0]
            METHODS[method].check(self._bound[key])
        except pb.IncompatibleError as error:
            return str(error)
        return None


def with_prior(prior):
    return Case(small_net(3), pb.Categorical(), classification(12), prior)


@cache
def learned_prior(structure):
    source = with_prior(pb.Isotropic(1.0))
    method = pb.Laplace(structure=structure, training=_MAP)
    return pb.fit(source.model("laplace"), source.data, method).as_prior(temperature=1.0)


def from_zoo(name, dtype=torch.float32):
    net, x = zoo.build(name, rows=12, dtype=dtype)
    if name == "squeezed":
        return Case(net, pb.Gaussian(), (x, torch.randn(12)))
    y = torch.randint(3, (12, *zoo.SHAPED.get(name, (3,))[1:]))
    if y.ndim == 1:
        return Case(net, pb.Categorical(), (x, y))
    return Case(net, pb.Categorical(ignore_index=255), (x, y.masked_fill(y == 2, 255)))


def frozen_in_float64():
    partly = from_zoo("reused", torch.float64)
    partly.net[0].bias.requires_grad_(False)
    partly.net[4].requires_grad_(False)
    return partly


def tagger():
    """Hugging Face's habits: keyword inputs, an output with `logits`, and -100 on padding."""

    def wiring(m, input_ids, attention_mask):
        hidden = (m.words(input_ids) * attention_mask[..., None]).cumsum(1).tanh()
        return OrderedDict(logits=m.head(hidden), hidden_states=(hidden,))

    mask = (torch.arange(4) < torch.randint(1, 5, (12, 1))).long()
    x = {"input_ids": torch.randint(7, (12, 4)), "attention_mask": mask}
    y = torch.randint(3, (12, 4)).masked_fill(mask == 0, -100)
    net = zoo.Wired(wiring, words=nn.Embedding(7, 4), head=nn.Linear(4, 3))
    return Case(net, pb.Categorical(ignore_index=-100), (x, y))


def censored():
    x, y = regression(12)
    return Case(small_net(), pb.Censored(pb.Gaussian(), upper=0.5), (x, y.clamp_max(0.5)))


def language_model():
    ids = torch.randint(4, (12, 4))
    return Case(nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4)), pb.NextToken(), (ids, ids))


_PRIORS = {
    "`Isotropic()`": pb.Isotropic(),
    "`LowRank(rank)`": pb.LowRank(1),
    "`RankOne()`": pb.RankOne(),
    "`Expanded()`": pb.Expanded(),
    "`ScaleMixture()`": pb.ScaleMixture(),
    "`IID(StudentT(...))`": pb.IID(dist.StudentT(3.0, 0.0, 1.0)),
    "`Hierarchical()`": pb.Hierarchical(),
    "`LogScale()` on some layers": {"0.bias": pb.LogScale(), "*": pb.Isotropic()},
    "`Isotropic()` on some layers, `Frozen()` on the rest": {"0": pb.Frozen(), "*": pb.Isotropic()},
    "`Point()` everywhere": pb.Point(),
    "`Frozen()` everywhere": pb.Frozen(),
}
_ZOO = {
    "conv": "Strided 2-D convs, BatchNorm, GroupNorm, dropout, pooling, in-place ReLU",
    "conv1d": "1-D convs: dilated, grouped, circular and transposed",
    "conv3d": "3-D convs",
    "sequence": "LayerNorm, and dense layers along a sequence",
    "rearranged": "Layers that see sequence-first or flattened rows",
    "embedding": "Embeddings with padding and positions",
    "bag": "`EmbeddingBag`",
    "lstm": "LSTM",
    "gru": "Bidirectional GRU",
    "transformer": "Attention with a padding mask; dict inputs",
    "tied": "Tied weights",
    "reused": "A layer that runs twice",
    "custom": "`weight_norm`, subclassed and unused layers; tuple inputs",
    "sorting": "Rows reordered inside the network",
    "squeezed": "An output with its last axis squeezed away",
    "pixels": "A label for each pixel, some ignored",
}
TABLES = {
    "Priors": {name: partial(with_prior, prior) for name, prior in _PRIORS.items()}
    | {
        "`MatrixNormal`, from `as_prior()`": lambda: with_prior(learned_prior("kron")),
        "`JointNormal`, from a full `as_prior()`": lambda: with_prior(learned_prior("full")),
    },
    "Likelihoods": {
        name if name.startswith("Your") else "`{}`{}{}".format(*name.partition(", ")): (
            lambda name=name: Case(*likelihoods.case(name, 12))
        )
        for name in likelihoods.CASES
    }
    | {"`Censored(Gaussian())`": censored, "`NextToken()`": language_model},
    "Networks": {text: partial(from_zoo, name) for name, text in _ZOO.items()}
    | {
        "Hugging Face outputs; a label for each token, some ignored": tagger,
        "Frozen parameters; float64": frozen_in_float64,
    },
}


@cache
def case(table, row):
    """Return a row's case, the same whichever test asks first."""
    with seeded(0, row):
        return TABLES[table][row]()


_INTRODUCTION = """\
# Compatibility

✓ means that the pair fits, predicts and survives saving and loading. A number means that `fit`
raises `IncompatibleError` before any training, for the reason of that number below the table.
The tests run every cell, and `python -m tests.compatibility` writes this page from the checks.

Columns are the methods' command-line names. `laplace, kron` is `Laplace(structure="kron")`, which
gives a diagonal to blocks that have no Kronecker form and says which. `ensemble` is an ensemble of
`MAP`; an ensemble of another method takes what that method takes. `LastLayer(prior)` goes wherever
its prior does.
"""
_PREAMBLES = {
    "Priors": "",
    "Likelihoods": "The prior is `Expanded` under `px-sghmc`, `LowRank` under `low-rank-vi` and "
    "otherwise `Isotropic`.\n[Likelihoods](likelihoods.md) says what each means.\n\n",
    "Networks": "The priors are as for the likelihoods. No method takes a network that is "
    "scripted or lazy,\nor whose rows affect each other or stay random in "
    "evaluation mode.\n\n",
}


def page():
    """Return the page's text."""
    parts = [_INTRODUCTION]
    for title, cases in TABLES.items():
        messages, lines = (
            [],
            [["", *(f"`{name}`" for name in METHODS)], ["---"] * (len(METHODS) + 1)],
        )
        for name in cases:
            found = [case(title, name).refusal(method) for method in METHODS]
            reasons = [message and _general(message) for message in found]
            messages += [r for r in dict.fromkeys(reasons) if r and r not in messages]
            lines.append([name, *(str(messages.index(r) + 1) if r else "✓" for r in reasons)])
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        notes = "".join(f"{at}. {message}\n" for at, message in enumerate(messages, 1))
        parts += [f"## {title}\n\n{_PREAMBLES[title]}{table}", *([notes] if notes else [])]
    return "\n".join(parts)


def _general(message):
    """Keep the first clause, which says what is needed, without the layer or the method's name."""
    method, _, need = message.partition(" needs ")
    return (
        f"The method needs {need.split(', but')[0].split(', and')[0].split('. ')[0]}."
        if need
        else method
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
