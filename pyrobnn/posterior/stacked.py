"""A weighted mixture of posteriors that were fitted apart."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import IncompatibleError
from pyrobnn.models.display import Summary
from pyrobnn.posterior.base import DEFAULT_DRAWS, Posterior, Values
from pyrobnn.posterior.blend import blend_draws, blend_predictions, deal
from pyrobnn.posterior.predictive_draws import PredictiveDraws
from pyrobnn.settings import check_count


class StackedPosterior(Posterior):
    """What `diagnostics.stack` returns. Each member reads the inputs in its own way.

    `num_samples` is each member's in `predict`, and the total in `predictive_draws`. `model` and
    `preprocessing` are those of the member with the largest share, where `init=` also starts.

    Attributes:
        members: The posteriors that have a share, by name.
        shares: The weight of every posterior that was offered, by name.
    """

    form = "stack"

    def __init__(self, members: Mapping[str, Posterior], shares: Mapping[str, float]) -> None:
        self.members, self.shares = dict(members), dict(shares)
        self._largest = self.members[max(self.members, key=self.shares.__getitem__)]
        super().__init__(self._largest.model.replace(), self._largest.target_shape)
        self.preprocessing = self._largest.preprocessing

    def predict(self, x: Any, *, num_samples: int | None = None, seed: int = 0) -> Any:
        parts = [
            own.predict(x, num_samples=num_samples, seed=seed) for own in self.members.values()
        ]
        if len(parts) == 1:
            return parts[0]
        return blend_predictions(parts, [self.shares[name] for name in self.members])

    def predictive_draws(
        self, x: Any, *, num_samples: int | None = None, seed: int = 0
    ) -> PredictiveDraws:
        count = DEFAULT_DRAWS if num_samples is None else num_samples
        check_count("num_samples", count)
        turns, owners = self._turns(count, seed)
        parts = [member.predictive_draws(x, num_samples=n, seed=own) for member, n, own in turns]
        return blend_draws(parts, owners)

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        check_count("n", n)
        self._check_one_network()
        turns, owners = self._turns(n, seed)
        drawn = [iter(member.weights(count, seed=own)) for member, count, own in turns]
        return [next(drawn[owner]) for owner in owners.tolist()]

    def was_fitted_on(self, data: Any) -> bool:
        """Tell whether `data` are the rows that set the shares, or a member's training rows."""
        own = super().was_fitted_on(data)
        return own or any(member.was_fitted_on(data) for member in self.members.values())

    def state(self) -> tuple[dict[str, Any], Values]:
        return {"names": list(self.members), "shares": self.shares}, {}

    def start(self, index: int) -> Values:
        return self._largest.start(index)

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        self._check_one_network()
        sites = [
            {name: value.shape for name, value in member.sample(1).items()}
            for member in self.members.values()
        ]
        if any(own != sites[0] for own in sites):
            raise IncompatibleError(
                "The members of this stack have different latent sites. Call weights(n) for "
                "whole networks, or sample one of post.members."
            )
        turns, owners = self._turns(count, seed)
        drawn = [member.sample(n, seed=own) for member, n, own in turns]
        yield {name: deal([values[name] for values in drawn], owners) for name in drawn[0]}

    def _turns(self, count: int, seed: int) -> tuple[list[tuple[Posterior, int, int]], Tensor]:
        """Share out draws: each member that gets any, with its count and seed, and their order.

        A count is within one of its due and unbiased, and the order is random.
        """
        generator, members = seeds.generator(seed, "stack"), list(self.members.values())
        edges = torch.tensor([self.shares[name] for name in self.members]).double().cumsum(0)
        offset = torch.rand((), generator=generator, dtype=torch.float64)
        places = (torch.randperm(count, generator=generator) + offset) / count
        used, owners, counts = torch.bucketize(places, edges[:-1]).unique(
            return_inverse=True, return_counts=True
        )
        pairs = zip(used.tolist(), counts.tolist(), strict=True)
        return [(members[at], n, seeds.derive(seed, "member", at)) for at, n in pairs], owners

    def _check_one_network(self) -> None:
        own = repr(self.model.network.module), self.preprocessing
        for member in self.members.values():
            if (repr(member.model.network.module), member.preprocessing) != own:
                raise IncompatibleError(
                    "The members of this stack differ in network or preprocessing, so their "
                    "weights cannot be pooled. Call sample_functions(x, n), or draw from one of "
                    "post.members."
                )

    def _summary(self) -> Summary:
        rows = [("member", "share", "method", "network", "likelihood")]
        for name, share in sorted(self.shares.items(), key=lambda item: -item[1]):
            about = ("", "", "")
            if (member := self.members.get(name)) is not None:
                network = type(member.model.network.module).__name__
                about = (member.record.method, network, str(member.model.likelihood))
            rows.append((name, f"{share:.1%}", *about))
        title = f"Stack of posteriors, weighted on {self.record.num_data:,} held-out rows"
        return replace(super()._summary(), title=title, table=rows, parts=())
