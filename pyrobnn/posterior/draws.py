"""A posterior held as stored draws."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs import Inputs
from pyrobnn.models import BNN
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import Posterior, Prediction, Values


class DrawsPosterior(Posterior):
    """The draws of a sampler, or the single one of MAP.

    Attributes:
        draws: Each site's values, of shape (chain, draw, ...), kept on the CPU.
        logit_scale: Multiplies the logits in predictions. It is no part of `weights`.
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

    def start(self, index: int) -> Values:
        last = self._take(torch.tensor([(index % self._shape[0] + 1) * self._shape[1] - 1]))
        weights = self.model.weights(next(last))
        return self.model.network.state_dict({name: w[0] for name, w in weights.items()})

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        """Draw without replacement, going round again once the stored draws are used up."""
        total = self._shape[0] * self._shape[1]
        order = torch.randperm(total, generator=seeds.generator(seed, "draws"))
        return self._take(order[torch.arange(count) % total])

    def _draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        chains, draws = self._shape
        wanted = draws if num_samples is None else -(-num_samples // chains)
        return chains, min(draws, wanted)

    def _predict(self, x: Inputs, found: Probe, num_samples: int | None, seed: int) -> Prediction:
        total = self._shape[0] * self._shape[1]
        return self._average(*self._outputs(x, found, min(num_samples or total, total), seed))

    def _outputs(self, x: Inputs, found: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        """Thin the chains evenly, keeping their order. The seed shifts the draws that are kept."""
        total = self._shape[0] * self._shape[1]
        shift = seed % max(1, total // count)
        chunks = self._take(torch.arange(1, count + 1) * total // count - 1 - shift)
        outputs, values = self._run(chunks, x, found)
        return outputs if self.logit_scale == 1 else outputs * self.logit_scale, values

    def _take(self, positions: Tensor) -> Iterator[Values]:
        device = self.model.network.device
        for some in positions.split(self._chunk_size()):
            chain, draw = some // self._shape[1], some % self._shape[1]
            yield {name: value[chain, draw].to(device) for name, value in self.draws.items()}
