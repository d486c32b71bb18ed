"""Turning a posterior into the prior of the next task."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.whitening import KroneckerRoot
from pyrobnn.curvature.kronecker import separate
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.structures.blockwise import BlockwiseCurvature
from pyrobnn.data.rows.provenance import Exposure
from pyrobnn.errors import IncompatibleError
from pyrobnn.models import BNN, Isotropic, Prior
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.models.priors.learned import Inherited, Source, white_name
from pyrobnn.models.priors.matrix_normal import MatrixNormal
from pyrobnn.models.sites import Values
from pyrobnn.network import Block
from pyrobnn.posterior.latents import Latents

BASELINE = "centered_prior(posterior, scale) works from any posterior."


class LearnedPrior(dict[str, Prior]):
    """A prior for each parameter, by name, to pass to `BNN`.

    Attributes:
        temperature: The factor on the posterior's covariance.
        kl_error: KL(prior ‖ posterior at that temperature) in nats. It is 0 unless the posterior
            has Kronecker factors, whose sum with the prior's precision had to become one product.
    """

    temperature: float = 1.0
    kl_error: float = 0.0

    def __repr__(self) -> str:
        title = f"LearnedPrior: temperature {self.temperature:.3g}, KL error {self.kl_error:.3g}"
        width = max(map(len, self), default=0)
        return "\n".join([title, *(f"  {name:{width}}  {prior!r}" for name, prior in self.items())])


class PriorBuilder:
    """Makes priors from a model's posterior, which is centred on `weights`.

    Args:
        temperature: Multiplies the posterior's covariance.
        fresh_head: Whether the last layer gets `Isotropic()` instead.
        doubt: What to say of the rows behind the weights, if the model has no record of them.
    """

    def __init__(
        self,
        model: BNN,
        weights: Values,
        temperature: float,
        fresh_head: bool,
        doubt: str = "its source has no record of the rows that it saw",
    ) -> None:
        self._model, self._weights = model, weights
        self._temperature, self._fresh_head = temperature, fresh_head
        known = model.provenance
        seen = (Exposure("", doubt=doubt),) if known is None else known.prior + known.posterior
        buffers = model.network.module.named_buffers()
        kept = {name: weights.get(name, buffer).clone() for name, buffer in buffers}
        self._source = Source(seen, kept, model.labels)

    def centered(self, scale: float) -> LearnedPrior:
        """Give every random weight this standard deviation."""
        means = {block: block.to_matrix(self._weights) for block in self._model.random_blocks()}
        return self._named(
            {b: MatrixNormal(m, scale, source=self._source) for b, m in means.items()}
        )

    def from_blocks(
        self, curvature: BlockwiseCurvature, precisions: Tensor, scale: float
    ) -> LearnedPrior:
        """Each block's sites are U (Z / √D) Vᵀ. A Kronecker block's D becomes an outer product."""
        priors: dict[Block, Prior] = {}
        diagonal, errors = {}, {}
        blocks = self._model.random_blocks()
        for block, basis, precision in zip(blocks, curvature.bases, precisions, strict=True):
            values = (precision + scale * basis.values) / self._temperature
            if basis.right is None:
                diagonal[block] = values.rsqrt()
                continue
            by_row, by_column, errors[block] = separate(values)
            mean = block.to_matrix(self._weights)
            root = _own_root(self._model.plan[block], mean)
            row_scale, column_scale = root.side_scales()
            if basis.left is None:
                left, by_row = root.left, by_row / row_scale.square()
            else:
                left = _compose(root.left, row_scale, basis.left).to(mean)
            right = _compose(root.right, column_scale, basis.right).mul_(by_column.rsqrt()).to(mean)
            scales = by_row.rsqrt()[:, None]
            priors[block] = MatrixNormal(mean, scales, left, right, source=self._source)
        learned = self._named(priors | self._rescaled(diagonal))
        learned.kl_error = sum(e for b, e in errors.items() if not (self._fresh_head and b.last))
        return learned

    def from_scales(self, scales: Values) -> LearnedPrior:
        """The sites are independent normals with these standard deviations."""
        model, by_block = self._model, {}
        like = model.network.like
        for block in model.random_blocks():
            prior = model.plan[block]
            sites = prior.sites(block, like)
            whitened = isinstance(prior, MatrixNormal | JointNormal)
            names = [white_name(name) if whitened else name for name in block.shapes]
            real = all(site.entry.support is torch.distributions.constraints.real for site in sites)
            if [site.name for site in sites] != names or not real:
                raise IncompatibleError(
                    f"Under {prior.describe(block)}, the posterior of the weights of "
                    f"{block.name!r} is not Gaussian, so it cannot serve as a prior. {BASELINE}"
                )
            deviations = dict(zip(block.shapes, (scales[name] for name in names), strict=True))
            by_block[block] = block.to_matrix(deviations).double() * math.sqrt(self._temperature)
        return self._named(self._rescaled(by_block))

    def from_root(self, rows: Tensor) -> LearnedPrior:
        """The sites' covariance is rowsᵀ rows."""
        latents = Latents(self._model)
        rows = rows if latents.whitening is None else latents.whitening.push(rows)
        layout = BlockLayout(sorted(latents.blocks.blocks, key=lambda block: block.last))
        # QR gives the Cholesky factor without squaring the condition number.
        upper = torch.linalg.qr(layout.flatten(latents.blocks.unflatten(rows)), mode="r").R
        root = upper.T * (upper.diagonal().sign() * math.sqrt(self._temperature))
        return self._named(self._joint(layout, root.to(self._model.network.dtype)))

    def _joint(self, layout: BlockLayout, root: Tensor) -> dict[Block, Prior]:
        mean = {name: self._weights[name] for name in layout.shapes}
        return dict.fromkeys(
            layout.blocks, JointNormal(mean, root.contiguous(), source=self._source)
        )

    def _rescaled(self, scales: Mapping[Block, Tensor]) -> dict[Block, Prior]:
        """Return the exact priors of blocks whose sites are independent, with these deviations."""
        priors: dict[Block, Prior] = {}
        plan = self._model.plan
        has_joint = any(isinstance(plan[block], JointNormal) for block in scales)
        whitening = Latents(self._model).whitening if has_joint else None
        for joint in whitening.joint if whitening else ():
            deviations = joint.layout.from_matrices([scales[b] for b in joint.layout.blocks])
            root = (joint.matrix * (joint.scale * deviations)).to(joint.matrix)
            priors |= self._joint(joint.layout, root)
        for block in scales.keys() - priors.keys():
            mean = block.to_matrix(self._weights)
            prior_root = _own_root(plan[block], mean)
            scale = (prior_root.scale * scales[block]).to(mean)
            priors[block] = MatrixNormal(
                mean, scale, prior_root.left, prior_root.right, source=self._source
            )
        return priors

    def _named(self, priors: Mapping[Block, Prior]) -> LearnedPrior:
        """List the priors by parameter. Blocks that have none are handed on frozen."""
        learned, source = LearnedPrior(), self._source
        for block in self._model.plan:
            prior = Isotropic() if self._fresh_head and block.last else priors.get(block)
            if prior is None:
                buffers = {
                    n: b for n, b in source.buffers.items() if n.rpartition(".")[0] == block.module
                }
                prior = Inherited(
                    buffers | {name: self._weights[name] for name in block.shapes}, source
                )
            learned.update(dict.fromkeys(block.shapes, prior))
        learned.temperature = self._temperature
        return learned


def _own_root(prior: Any, like: Tensor) -> KroneckerRoot:
    if isinstance(prior, MatrixNormal):
        return prior.root(like)
    return KroneckerRoot(None, None, like.new_ones(1, 1))


def _compose(outer: Tensor | None, scale: Tensor, inner: Tensor) -> Tensor:
    """Return outer diag(scale) inner as a new float64 matrix."""
    product = scale[:, None] * inner.to_dense()
    return product if outer is None else outer.double() @ product
