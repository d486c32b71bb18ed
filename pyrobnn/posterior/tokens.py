"""A language model's predictions and text, from a few drawn networks that run one at a time."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.next_token import IGNORED
from pyrobnn.models.sites import Values
from pyrobnn.network import Network
from pyrobnn.network.functional import run_module
from pyrobnn.posterior.predictions.classification import ClassificationPrediction, entropy
from pyrobnn.posterior.predictions.readout import check_outputs

DRAWS = 6
_ROWS_AT_ONCE = 4  # of the vocabulary's length, so that they stay in the cache


class Drawn(NamedTuple):
    """One network of a posterior, its share of the average, and the factor on its logits."""

    share: float
    network: Network
    weights: Values
    factor: float


@dataclass(frozen=True)
class Generation:
    """What `generate` wrote. Each tensor is (rows, new tokens), and a row that ended is padded.

    Attributes:
        tokens: The new tokens, without the prompt. Padding repeats the end token.
        entropy: The total uncertainty before each token, in nats; 0 at padding.
        mutual_information: The part of it on which the drawn networks disagree.
    """

    tokens: Tensor
    entropy: Tensor
    mutual_information: Tensor


def predict(draws: Sequence[Drawn], x: Inputs, shifts: bool) -> ClassificationPrediction:
    """Average each token's probabilities. Memory is that of two outputs, whatever the draws."""
    outputs = (draw.network(draw.weights, x) for draw in draws)
    log_probs, expected = _average(draws, outputs)
    return ClassificationPrediction(
        log_probs[None], expected.new_ones(1), expected, ignore_index=IGNORED, shifts_labels=shifts
    )


def generate(
    draws: Sequence[Drawn],
    x: Inputs,
    length: int,
    temperature: float,
    top_k: int,
    end: Any,
    generator: torch.Generator,
) -> Generation:
    """Draw each token from the networks' average. transformers' models keep a cache each."""
    ids, mask = _prompt(x)
    modules = [draw.network.holding(draw.weights).template for draw in draws]
    config = getattr(modules[0], "generation_config", None)
    end = getattr(config, "eos_token_id", None) if end is None else end
    ends = ids.new_tensor([] if end is None else end).flatten()
    inner = getattr(modules[0], "get_base_model", lambda: modules[0])()
    key = "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"
    caches: list[Any] = [None] * len(draws)
    steps: list[tuple[Tensor, ...]] = []
    live = torch.ones_like(ids[:, 0], dtype=torch.bool)

    def last_logits(start: int) -> Iterator[Tensor]:
        positions = (mask.cumsum(1) - 1).clamp_min(0)[:, start:]
        for at, module in enumerate(modules):
            if config is None:
                given = {"input_ids": ids, "attention_mask": mask}
                inputs = {key: given[key] for key in x} if isinstance(x, Mapping) else ids
                yield run_module(module, inputs)[:, -1]
                continue
            cached = {key: caches[at], "use_cache": True, "position_ids": positions}
            output = module(input_ids=ids[:, start:], attention_mask=mask, **cached)
            caches[at] = output[key]
            yield output.logits[:, -1].float()

    while len(steps) < length and live.any():
        log_probs, expected = _average(draws, last_logits(ids.shape[1] - 1 if steps else 0))
        best, tokens = log_probs.topk(min(top_k, log_probs.shape[1]) if temperature else 1)
        chances = (best / (temperature or 1)).softmax(1)
        token = tokens.gather(1, chances.multinomial(1, generator=generator))[:, 0]
        token, total = token.where(live, ids[:, -1]), entropy(log_probs)
        steps.append((token, total * live, (total - expected).clamp_min(0) * live))
        ids, mask = torch.cat([ids, token[:, None]], 1), torch.cat([mask, mask[:, -1:]], 1)
        live = live & ~torch.isin(token, ends)
    return Generation(*(torch.stack(part, 1) for part in zip(*steps, strict=True)))


def _average(draws: Sequence[Drawn], outputs: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the log of the mean probabilities, and the mean entropy."""
    probs = expected = None
    outputs = iter(outputs)
    for draw in draws:
        logits = next(outputs)
        if probs is None or expected is None:
            probs, expected = logits.new_zeros(logits.shape), logits.new_zeros(logits.shape[:-1])
        flat, sums, entropies = logits.flatten(0, -2), probs.flatten(0, -2), expected.view(-1)
        size = len(flat) if flat.is_cuda else max(_ROWS_AT_ONCE, 2**17 // flat.shape[1])
        for at in range(0, len(flat), size):
            log_probs = (flat[at : at + size] * draw.factor).log_softmax(1).clamp_min(-80)
            own = log_probs.exp()
            sums[at : at + size].add_(own, alpha=draw.share)
            entropies[at : at + size].sub_(torch.linalg.vecdot(own, log_probs), alpha=draw.share)
        del logits, flat
    assert probs is not None and expected is not None
    check_outputs(expected)
    return probs.log_(), expected


def _prompt(x: Inputs) -> tuple[Tensor, Tensor]:
    """Return the ids and their mask, with any padding moved to the left."""
    named = x if isinstance(x, Mapping) else {"input_ids": x}
    ids = named.get("input_ids")
    known = named.keys() <= {"input_ids", "attention_mask"}
    if not known or not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise DataError(
            "generate takes token ids of shape (rows, tokens), or a dict of 'input_ids' and "
            "'attention_mask'."
        )
    mask: Any = named.get("attention_mask", torch.ones_like(ids))
    if not mask.any(1).all():
        raise DataError("Each prompt needs at least one token.")
    order = mask.argsort(dim=1, stable=True)
    return ids.gather(1, order), mask.gather(1, order).long()
