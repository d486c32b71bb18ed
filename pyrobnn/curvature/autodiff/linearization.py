"""A network linearised in some of its weights: outputs, Jacobian products and Jacobians."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.function import BlockFunction, gradients, pull_back
from pyrobnn.curvature.autodiff.jacobians import times
from pyrobnn.curvature.autodiff.survey import TRIAL_ROWS, Survey, row_size, survey
from pyrobnn.curvature.autodiff.tape import Tape
from pyrobnn.curvature.autodiff.whitening import Whitening
from pyrobnn.curvature.memory import budget, slices
from pyrobnn.data.inputs.arguments import Inputs, map_inputs, num_rows, take, wants_graph
from pyrobnn.errors import DataError
from pyrobnn.network import Block, Network
from pyrobnn.network.derivatives import jittered

Pushed = tuple[Tensor, Tensor]

# One row may go over the budget, or a large layer would crawl column by column.
_ONE_ROW = 2**28


class Linearization:
    """The network at `weights`, as a function of the parameters of `blocks` only.

    J is the Jacobian of a row's K outputs with respect to those P parameters, as backward-mode
    autograd defines it. Every method cuts its rows to a memory budget. `output`, `jvp` and
    `jacobian` are differentiable in `x` when grad mode is on and `x` requires grad.

    Args:
        network: The network.
        weights: Overrides of its parameters. They include those of `blocks`; any more stay fixed.
        blocks: The blocks that vary.
        whitening: A map T from other coordinates to the weights. J then stands for J T.

    Attributes:
        blocks: The blocks that vary.
        layout: Their flat order: one after another, each its weight and then its bias.
        mode: Their flat values, (P,).
    """

    def __init__(
        self,
        network: Network,
        weights: Mapping[str, Tensor],
        blocks: Sequence[Block],
        whitening: Whitening | None = None,
    ) -> None:
        self.whitening = whitening
        self._function = BlockFunction(network, weights, blocks)
        self.layout = self._function.layout
        self.blocks = self.layout.blocks
        self.mode = self.layout.flatten(self._function.weights)
        self._survey: Survey | None = None
        self._pushes = [self._push_forward, self._push_backward_twice, self._push_by_rows]
        # Each pass reads all the weights, which only pays if the rows' share is larger.
        stored = sum(weight.nbytes for weight in network.weights.values())
        room = stored if network.base.names else 8 * stored  # a base leaves little to spare
        self._budget = max(budget(self.mode.device), min(room, 2**29))

    def output(self, x: Inputs) -> Tensor:
        """Return the output, (N, *O)."""
        with self._function.running(grad=wants_graph(x)):
            return torch.cat([self._function({}, take(x, run)) for run in self._runs(x, 1)])

    def jvp(self, x: Inputs, vectors: Tensor) -> Tensor:
        """Return J v for each of `vectors` (V, P), of shape (V, N, *O)."""
        graph = wants_graph(x)
        x, vectors = (
            x if graph else map_inputs(Tensor.detach, x),
            self._to_weights(vectors.detach()),
        )
        if self.favours_rows(x, len(vectors)):
            return self._push_by_rows({}, x, vectors, graph)[1]
        parts = []
        for run in self._runs(x, 1 + len(vectors)):
            rows = take(x, run)
            groups = self._groups(rows, vectors)
            parts.append(torch.cat([self._push({}, rows, group, graph)[1] for group in groups]))
        return torch.cat(parts, dim=1)

    def vjp(self, x: Inputs, cotangents: Tensor) -> Tensor:
        """Return Σ_n J_nᵀ u_n, (P,), for `cotangents` u shaped like the output."""
        total = torch.zeros_like(self.mode)[None]
        for run in self._runs(x, 2):
            with self._function.running(grad=True):
                leaves = self._function.leaves(self.blocks)
                output = self._function(leaves, take(x, run))
            total += self._pull(output, leaves, cotangents[None, run])
        return self._from_weights(total)[0]

    def jacobian(self, x: Inputs) -> Tensor:
        """Return the whole Jacobian, (N, K, P). It is for small problems."""
        tapes = self.tapes(x, width=self.layout.size, graph=wants_graph(x))
        join = self.layout.from_matrices
        return torch.cat([join([part.dense() for part in tape.jacobians()]) for tape in tapes])

    def sandwich(
        self, x: Inputs, vectors: Tensor, middle: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return Σ_n J_nᵀ middle(output, J v)_n, (V, P), with one forward pass for both sides."""
        total, vectors = torch.zeros_like(vectors), self._to_weights(vectors)
        for run in self._runs(x, 2 + len(vectors)):
            rows, products = take(x, run), []
            for group in self._groups(rows, vectors):
                with self._function.running(grad=True):
                    leaves = self._function.leaves(self.blocks)
                output, tangents = self._push(leaves, rows, group, False)
                products.append(self._pull(output, leaves, middle(output.detach(), tangents)))
            total += torch.cat(products)
        return self._from_weights(total)

    def survey(self, x: Inputs) -> Survey:
        """Return how the network uses its blocks, from a trial run on the first inputs seen."""
        rows = num_rows(x)
        if rows == 0:
            raise DataError("x has no rows.")
        if self._survey is None or self._survey.rows < min(rows, TRIAL_ROWS):
            self._survey = survey(self._function, map_inputs(Tensor.detach, x))
        return self._survey

    def favours_rows(self, x: Inputs, vectors: int) -> bool:
        """Whether so many products come cheaper from the rows' Jacobians than one by one."""
        surveyed = self.survey(x)
        if surveyed.head:
            return True
        regular = len(surveyed.watched) == len(self.blocks) and not surveyed.selects
        return regular and 2 * vectors > surveyed.outputs + 2

    def tapes(
        self,
        x: Inputs,
        *,
        columns: int | None = None,
        width: int = 0,
        graph: bool = False,
        stream: bool = False,
        whiten: bool = True,
    ) -> Iterator[Tape]:
        """Record forward passes over runs of the rows, in order.

        Args:
            x: The inputs.
            columns: How many cotangents each row will get; by default K.
            width: How many numbers the caller will hold for each row and cotangent.
            graph: Whether results must be differentiable in `x`.
            stream: Favour many rows and few cotangents at a time, which suits a caller that
                only sums over the gradients.
            whiten: Whether the Jacobians are J T, rather than those of the weights themselves.
        """
        surveyed = self.survey(x)
        size = self.mode.element_size() * max(1, row_size(x) / max(1, surveyed.inputs))
        # A final layer alone keeps no activations, only its inputs.
        fixed = size * (surveyed.activations / (2 if surveyed.head else 1) + surveyed.patches)
        each = size * (2 * surveyed.grads + surveyed.outputs + width)
        if len(surveyed.watched) < len(self.blocks):
            each, stream = each + size * surveyed.activations, False
        row = fixed + each * (1 if stream else columns or surveyed.outputs)
        limit = self._budget / 4 if stream else max(self._budget, _ONE_ROW)

        def record(rows: Inputs) -> Tape:
            fit = max(1, int(limit / num_rows(rows) / each))
            whitening = self.whitening if whiten else None
            return Tape(
                self._function, surveyed, rows, graph=graph, max_columns=fit, whitening=whitening
            )

        for run in slices(num_rows(x), row, 0 if surveyed.selects else self._budget):
            tape = record(take(x, run))
            if tape.usable:
                yield tape
            else:
                yield from (record(take(x, slice(i, i + 1))) for i in range(run.start, run.stop))

    def _to_weights(self, vectors: Tensor) -> Tensor:
        return vectors if self.whitening is None else self.whitening.push(vectors)

    def _from_weights(self, gradients: Tensor) -> Tensor:
        return gradients if self.whitening is None else self.whitening.pull(gradients)

    def _row_bytes(self, x: Inputs) -> float:
        surveyed = self.survey(x)
        growth = max(1, row_size(x) / max(1, surveyed.inputs))
        return surveyed.activations * growth * self.mode.element_size()

    def _runs(self, x: Inputs, copies: int) -> list[slice]:
        return slices(num_rows(x), min(copies, 8) * self._row_bytes(x), self._budget)

    def _groups(self, x: Inputs, vectors: Tensor) -> list[Tensor]:
        runs = slices(len(vectors), num_rows(x) * self._row_bytes(x), self._budget)
        return [vectors[run] for run in runs]

    def _pull(self, output: Tensor, leaves: dict[str, Tensor], cotangents: Tensor) -> Tensor:
        with self._function.running(grad=False):
            grads = (gradients(output, leaves, one.reshape(output.shape)) for one in cotangents)
            return torch.stack([self.layout.flatten(grad) for grad in grads])

    def _push(self, leaves: dict[str, Tensor], x: Inputs, vectors: Tensor, graph: bool) -> Pushed:
        """Return the output at `leaves` and J v, by the first route that the network allows."""
        if not self.survey(x).forward_mode and self._push_forward in self._pushes:
            self._pushes.remove(self._push_forward)
        for index, route in enumerate(self._pushes):
            try:
                if route != self._pushes[-1] and not self._is_sound(route, x):
                    continue
                output, tangents = route(leaves, x, vectors, graph)
            except (RuntimeError, UserWarning) as error:
                if route == self._pushes[-1] or isinstance(error, torch.OutOfMemoryError):
                    raise
            else:
                del self._pushes[:index]
                break
        return output, tangents if graph else tangents.detach()

    def _is_sound(self, route: Callable[..., Pushed], x: Inputs) -> bool:
        """Tell, from one trial, whether a route's J is the backward pass's: u · J v = Jᵀ u · v.

        A backward pass of the user's own may drop the graph, and so give a J v of zero.
        """
        network = self._function.network
        key = (route.__name__, tuple(self.layout.shapes))
        if key not in network.findings.passed and not network.findings.general:
            x, generator = map_inputs(Tensor.detach, take(x, slice(2))), torch.Generator()
            with self._function.running(grad=True):
                moved = jittered(network, self.layout.shapes)
                leaves = {name: weight.requires_grad_() for name, weight in moved.items()}
                output = self._function(leaves, x)
                u = torch.randn(output.shape, generator=generator.manual_seed(0)).to(output)
                pulled = self.layout.flatten(gradients(output, leaves, u))
                # Every block gets an equal share of the product, so that none can hide.
                shares = self.layout.block_sums(pulled.double().square())
                v = (pulled / self.layout.spread(shares.clamp_min(1e-8 * shares.max() + 1e-30))).to(
                    u
                )
                pushed = route(leaves, x, v[None], False)[1].detach()
            error = (pushed[0] * u).sum() - pulled @ v
            network.findings.passed[key] = not error.abs() > 0.02
        return network.findings.passed.get(key, False)

    def _push_forward(
        self, leaves: dict[str, Tensor], x: Inputs, vectors: Tensor, graph: bool
    ) -> Pushed:
        function = self._function
        weights = leaves or {name: function.weights[name] for name in self.layout.shapes}

        def push(vector: Tensor) -> Pushed:
            tangents = self.layout.unflatten(vector)
            return torch.func.jvp(lambda w: function(w, x), (weights,), (tangents,))[:2]

        with function.running(grad=graph or bool(leaves), transforms=True):
            if len(vectors) > 1:
                return torch.vmap(push, out_dims=(None, 0))(vectors)  # type: ignore[arg-type]
            output, tangent = push(vectors[0])
            return output, tangent[None]

    def _push_backward_twice(
        self, leaves: dict[str, Tensor], x: Inputs, vectors: Tensor, graph: bool
    ) -> Pushed:
        # Jᵀu is linear in u, so its own backward pass multiplies by J.
        with self._function.running(grad=True, transforms=True):
            leaves = leaves or self._function.leaves(self.blocks)
            output = self._function(leaves, x)
            probe = torch.zeros_like(output, requires_grad=True)
            pulled = self.layout.flatten(gradients(output, leaves, probe, graph=True))
            if not _differentiable_twice(pulled):
                raise RuntimeError("The network has no double backward.")
            tangents = [pull_back(pulled, [probe], vector, graph=graph)[0] for vector in vectors]
            return output, torch.stack([probe.detach() if t is None else t for t in tangents])

    def _push_by_rows(
        self, leaves: dict[str, Tensor], x: Inputs, vectors: Tensor, graph: bool
    ) -> Pushed:
        matrices, outputs, parts = self.layout.to_matrices(vectors), [], []
        for tape in self.tapes(x, width=2 * len(vectors), graph=graph, whiten=False):
            products = [times(tape.jacobians(u), matrices) for u in tape.identity()]
            tangents = torch.cat(products, dim=1).movedim(-1, 0)
            parts.append(tangents.reshape(len(vectors), *tape.output.shape))
            outputs.append(tape.output)
        with self._function.running(grad=graph or bool(leaves)):
            output = self._function(leaves, x) if leaves else torch.cat(outputs)
        return output, torch.cat(parts, dim=1)


def _differentiable_twice(tensor: Tensor) -> bool:
    """Look for the error node of `once_differentiable`, which autograd would skip in silence."""
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                return False
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
    return True
