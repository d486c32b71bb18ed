"""A posterior held as stored draws."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.rows import Rows
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.io.packing import Saved
from pyrobnn.posterior.networks import run_networks
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.posterior.serving.members import SERVED, SERVED_HEADS, Member, Sampled
from pyrobnn.posterior.updating import resampled


class DrawsPosterior(Posterior):
    """The draws of a sampler, or the single one of MAP.

    Attributes:
        draws: Each site's values, of shape (chain, draw, ...), kept on the CPU.
        logit_scale: Multiplies the logits in predictions. `weights` folds it into the last layer.
    """

    form = "draws"

    def __init__(
        self, model: BNN, target_shape: tuple[int, ...], draws: Values, *, logit_scale: float = 1.0
    ) -> None:
        super().__init__(model, target_shape)
        self.logit_scale = logit_scale
        self.draws = {name: value.detach().cpu() for name, value in draws.items()}
        self._shape = tuple(next(iter(draws.values())).shape[:2]) if draws else (1, 1)

    def state(self) -> tuple[dict[str, Any], Values]:
        return {"logit_scale": self.logit_scale}, self.draws

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        return cls(saved.model, saved.target_shape, saved.tensors(on_device=False), **saved.state)

    def start(self, index: int) -> Values:
        last = self._take(torch.tensor([(index % self._shape[0] + 1) * self._shape[1] - 1]))
        weights = self.model.weights(next(last))
        return self.model.network.state_dict({name: w[0] for name, w in weights.items()})

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        """Draw without replacement, going round again once the stored draws are used up."""
        total = self._shape[0] * self._shape[1]
        order = torch.randperm(total, generator=seeds.generator(seed, "draws"))
        return self._take(order[torch.arange(count) % total])

    def draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        chains, draws = self._shape
        wanted = draws if num_samples is None else -(-num_samples // chains)
        return chains, min(draws, wanted)

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        total = self._shape[0] * self._shape[1]
        count = min(count or (SERVED_HEADS if self.record.head else SERVED), total)
        chunks = list(self._take(self._thinned(count, seed)))
        draws = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return [(1.0, Sampled(self, draws, count == total))]

    def _taking_in(self, rows: Rows, seed: int) -> Self:
        total = self._shape[0] * self._shape[1]
        if total == 1:
            return super()._taking_in(rows, seed)
        scores = []
        for x, y in rows.batches(rows.pass_size(256)):
            draws = self.readout.in_chains(*self._outputs(x, self._probe(x), total, 0), 1, None)
            scores.append(draws.log_prob(y)[0].sum(-1))
        other, kept = copy.copy(self), resampled(torch.stack(scores).sum(0), seed)
        other.draws = {name: value.flatten(0, 1)[None, kept] for name, value in self.draws.items()}
        other._shape, other.has_chains, other.sample_stats = (1, len(kept)), False, {}
        return other

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        total = self._shape[0] * self._shape[1]
        return self.readout.from_draws(
            *self._outputs(x, probe, min(num_samples or total, total), seed)
        )

    def _unscaled_outputs(
        self, x: Inputs, probe: Probe, count: int, seed: int
    ) -> tuple[Tensor, Values]:
        return run_networks(self.model, self._take(self._thinned(count, seed)), x, probe)

    def _thinned(self, count: int, seed: int) -> Tensor:
        """Thin the chains evenly, keeping their order. The seed shifts the draws that are kept."""
        total = self._shape[0] * self._shape[1]
        return torch.arange(1, count + 1) * total // count - 1 - seed % max(1, total // count)

    def _take(self, positions: Tensor) -> Iterator[Values]:
        device = self.model.network.device
        for some in positions.split(self._chunk_size()):
            chain, draw = some // self._shape[1], some % self._shape[1]
            yield {name: value[chain, draw].to(device) for name, value in self.draws.items()}
