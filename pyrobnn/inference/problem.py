"""What a method is given: a model bound to checked data, and how to start."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.prior_sources import prior_start
from pyrobnn.inference.runtime.checkpoints.folder import Checkpoint
from pyrobnn.inference.runtime.limits import check_memory
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.targets.recorded import RecordedTarget
from pyrobnn.models import BNN, Frozen, Point
from pyrobnn.models.head import Head
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.network.initialization import fresh_weights
from pyrobnn.network.probe import Probe, probe_network
from pyrobnn.posterior import MixturePosterior, Posterior

_FULL_BATCH_COST = (
    4_000_000  # multiplications; up to here a step costs little more than a small one
)
_BATCH_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The arguments of `fit`, checked. Methods never change `model`; they make new ones.

    Attributes:
        probe: The network's output on a few rows, and its cost.
        target_shape: The shape of one row's targets in predictions.
        points_trained: Whether the network already holds the final `Point()` weights.
        label: What the progress bar says, or `None` for no bar.
        checkpoint: Where its loops keep their state.
        keeps_partial: Whether Ctrl-C gives the draws or members so far.
        index: Which ensemble member this is.
        ensemble_seed: In a member, a seed that the other members have too.
        times: A table's time for each row, so that the latest are held out.
        groups: Its group for each row, if groups are held out whole.
        is_format1: Whether it resumes a checkpoint of format 1, and so must keep to that plan.
        scales_fitted: Whether a Pyro model's scales have had theirs.
    """

    model: BNN
    rows: Rows
    valid: Rows | None
    probe: Probe
    target_shape: tuple[int, ...]
    seed: int
    pretrained: bool
    points_trained: bool
    init: Posterior | None
    workers: int
    label: str | None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    keeps_partial: bool = False
    index: int = 0
    ensemble_seed: int | None = None
    times: np.ndarray | None = None
    groups: np.ndarray | None = None
    is_format1: bool = False
    scales_fitted: bool = False

    @property
    def is_small(self) -> bool:
        """Whether a gradient over all rows is cheap enough to take at every step."""
        return (
            self.rows.in_memory and len(self.rows) * self.probe.multiplications <= _FULL_BATCH_COST
        )

    @property
    def from_scratch(self) -> bool:
        """Whether no earlier fit has trained the network, so that training mode may be used."""
        return self.init is None and not self.points_trained and not prior_start(self.model)

    def batch_size(self, given: int | None) -> int:
        """Return the batch size given, or the loader's, or all rows if that is cheap, or 128."""
        size = given or self.rows.batch_size or (len(self.rows) if self.is_small else _BATCH_SIZE)
        return min(size, len(self.rows))

    def pass_size(self) -> int:
        """Return the batch size for passes over the data whose result does not depend on it."""
        return self.rows.pass_size(self.probe.batch_size)

    def in_memory(self) -> "Problem":
        """Return the problem on fixed tensors, so that the density never changes between steps."""
        return replace(self, rows=self.model.rows(self.rows.tensors()))

    def check_full_batch(self, method: str, extra: int, copies: int = 1) -> None:
        """Raise unless all rows' activations fit in memory, beside `extra` numbers."""
        network, numbers = self.model.network, 3 * len(self.rows) * self.probe.activations + extra
        check_memory(
            numbers * network.dtype.itemsize * copies,
            network.device,
            f"{method}, which takes all {len(self.rows):,} rows at once through the network,",
            "Use SGHMC(), which takes minibatches.",
        )

    def target(
        self, *, points: bool = False, held: dict[str, Tensor] | None = None
    ) -> DirectTarget:
        """Return the posterior density, with `points` also over untrained `Point()` weights."""
        points = points and not self.points_trained
        kind = RecordedTarget if isinstance(self.model, PyroModel) else DirectTarget
        return kind(self.model, self.rows, self.probe.output, points=points, held=held)

    def start(self, index: int) -> dict[str, Tensor]:
        """Return the weights at which chain or member `index` starts.

        The first starts at the network's. The others are initialised afresh, or an ensemble would
        collapse and R-hat would flatter; `pretrained`, `init` and a learned prior override that.
        """
        weights = self.model.network.weights
        if self.init is not None:
            source = self.init.start(self.index + index)
        elif self.pretrained or index == 0:
            return weights
        else:
            with seeds.seeded(self.seed, "start", index):
                source = fresh_weights(self.model.network) | prior_start(self.model)
        for name in self._free_names():
            if name not in source or source[name].shape != weights[name].shape:
                raise IncompatibleError(
                    f"init is a posterior of another network: it has no {name!r} of shape "
                    f"{tuple(weights[name].shape)}."
                )
            weights[name] = source[name].to(weights[name])
        return weights

    def on_features(self) -> "Problem | None":
        """Return the same problem for the last layer alone, if nothing before it can change."""
        head, free = self.probe.head, set(self._free_names())
        blocks = {b: prior for b, prior in self.model.plan.items() if b.module == head}
        alone = free <= {name for block in blocks for name in block.shapes}
        fixed_rows = all(rows is None or rows.in_memory for rows in (self.rows, self.valid))
        if not head or not alone or not fixed_rows or len(blocks) == len(self.model.plan):
            return None
        if not blocks or any(block.aliases for block in blocks):
            return None
        last = Head(self.model, self.probe)
        rows, valid = last.rows(self.rows), self.valid and last.rows(self.valid)
        probe = probe_network(last.model.network, next(rows.batches(2))[0])
        return replace(self, model=last.model, rows=rows, valid=valid, probe=probe)

    def from_features(self, posterior: Posterior) -> None:
        """Put a posterior that was fitted `on_features` back on the whole network."""
        if isinstance(posterior, MixturePosterior):
            for member in posterior.members:
                self.from_features(member)
        whole = self.model.with_weights(posterior.model.network.weights)
        posterior.model = whole.replace(plan=self.model.plan | posterior.model.plan)

    def _free_names(self) -> list[str]:
        fixed = (Frozen, Point) if self.points_trained else Frozen
        free = (block for block, prior in self.model.plan.items() if not isinstance(prior, fixed))
        return [name for block in free for name in block.shapes]


def target_shape_of(model: BNN, probe: Probe, rows: Rows) -> tuple[int, ...]:
    """Predictions are shaped like the targets, so that `mean - y` cannot broadcast by accident."""
    if model.likelihood.task == "regression":
        return tuple(next(rows.batches(1))[1].shape[1:])
    shape = model.likelihood.target_shape(probe.output)
    return () if math.prod(shape) == 1 else shape


def with_state_of(model: BNN, init: Posterior, index: int) -> BNN:
    """Take over what start `index` of `init` has besides random weights.

    That is its `Point()` weights, and its buffers outside `Frozen()` layers.
    """
    frozen = model.frozen_modules()
    buffers = model.network.module.named_buffers()
    wanted = {name: buffer for name, buffer in buffers if name.rpartition(".")[0] not in frozen}
    wanted |= {name: model.network.weights[name] for name in model.point_names()}
    state = init.start(index)
    return model.with_weights(
        {n: state[n] for n in wanted if n in state and state[n].shape == wanted[n].shape}
    )
