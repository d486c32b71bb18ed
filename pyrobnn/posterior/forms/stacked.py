"""A weighted mixture of posteriors that were fitted apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pyrobnn import seeds
from pyrobnn.errors import FormatError, IncompatibleError
from pyrobnn.models.display import Summary
from pyrobnn.models.sites import Values
from pyrobnn.posterior.base import DEFAULT_DRAWS, Posterior
from pyrobnn.posterior.exposures import encoding_of
from pyrobnn.posterior.forms.mixture import Mixture, Turns
from pyrobnn.posterior.io.packing import Saved
from pyrobnn.posterior.predictions.blend import blend_draws, blend_predictions
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.serving.members import Member
from pyrobnn.settings import Count, check


class StackedPosterior(Mixture):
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
        for member in self.members.values():  # `observed` gives them all the same arrays
            self.model.labels |= member.model.labels

    def predict(self, x: Any, *, num_samples: int | None = None, seed: int = 0) -> Any:
        parts = [
            member.predict(x, num_samples=num_samples, seed=seed)
            for member in self.members.values()
        ]
        if len(parts) == 1:
            return parts[0]
        return blend_predictions(parts, [self.shares[name] for name in self.members])

    def predictive_draws(
        self, x: Any, *, num_samples: int | None = None, seed: int = 0
    ) -> PredictiveDraws:
        check("num_samples", num_samples, Count | None)
        turns, owners = self._turns(num_samples or DEFAULT_DRAWS, seed)
        parts = [
            member.predictive_draws(x, num_samples=n, seed=member_seed)
            for member, n, member_seed in turns
        ]
        return blend_draws(parts, owners)

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        self._check_one_network()
        return super().weights(n, seed=seed)

    def was_fitted_on(self, data: Any) -> bool:
        """Tell whether `data` are the rows that set the shares, or a member's training rows."""
        set_shares = super().was_fitted_on(data)
        return set_shares or any(member.was_fitted_on(data) for member in self.members.values())

    def state(self) -> tuple[dict[str, Any], Values]:
        return {"names": list(self.members), "shares": self.shares}, {}

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        members = {}
        for index, name in enumerate(saved.state["names"]):
            net = saved.net.get(name) if isinstance(saved.net, Mapping) else saved.net
            try:
                members[name] = saved.part(index, net)
            except FormatError as error:
                raise FormatError(
                    f"In the member {name!r}: {error} Give members their own as {{{name!r}: net}}."
                ) from None
        return cls(members, saved.state["shares"])

    @property
    def parts(self) -> Sequence[Posterior]:
        return list(self.members.values())

    def start(self, index: int) -> Values:
        return self._largest.start(index)

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        self._check_one_network()
        sites = [
            {name: value.shape for name, value in member.sample(1).items()}
            for member in self.members.values()
        ]
        if any(shapes != sites[0] for shapes in sites):
            raise IncompatibleError(
                "The members of this stack have different latent sites. Call weights(n) for "
                "whole networks, or sample one of post.members."
            )
        return super().sample_chunks(count, seed)

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        if len({encoding_of(member.preprocessing) for member in self.members.values()}) > 1:
            raise IncompatibleError(
                "The members of this stack encode the table differently, so no one tensor serves "
                "them all. Serve each of post.members, and mix them by post.shares."
            )
        total = sum(self.shares[name] for name in self.members)
        return [
            (self.shares[name] / total * share, part)
            for name, member in self.members.items()
            for share, part in member._served(count, seed)
        ]

    def _turns(self, count: int, seed: int) -> Turns:
        """A count is within one of its due and unbiased, and the order is random."""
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
        first = repr(self.model.network.module), self.preprocessing
        for member in self.members.values():
            if (repr(member.model.network.module), member.preprocessing) != first:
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
        title = f"Stack of posteriors, weighted on {self.record.num_data:,} rows"
        return replace(super()._summary(), title=title, table=rows, parts=())
