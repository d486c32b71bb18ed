"""Turning a posterior into the prior of the next task."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.curvature.blockwise import BlockwiseCurvature
from pyrobnn.curvature.kronecker import separate
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.whitening import KroneckerRoot
from pyrobnn.data.provenance import Exposure
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models import BNN, Categorical, Isotropic, Prior
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.models.priors.learned import Inherited, Source, white_name
from pyrobnn.models.priors.matrix_normal import MatrixNormal
from pyrobnn.network import Block
from pyrobnn.posterior.base import Posterior, Values
from pyrobnn.posterior.gaussian import GaussianPosterior
from pyrobnn.posterior.latents import Latents
from pyrobnn.posterior.mean_field import MeanFieldPosterior
from pyrobnn.settings import check_positive

_BASELINE = "centered_prior(posterior, scale) works from any posterior."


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


@torch.no_grad()
@torch.inference_mode(False)
def as_prior(posterior: Posterior, temperature: float | None, fresh_head: bool) -> LearnedPrior:
    """Do the work of `Posterior.as_prior`."""
    if not isinstance(posterior, GaussianPosterior | MeanFieldPosterior):
        raise IncompatibleError(
            f"Only Laplace and mean-field VI give a Gaussian that can serve as a prior, and this "
            f"posterior is from {posterior.record.method}. {_BASELINE}"
        )
    if isinstance(posterior, GaussianPosterior) and posterior.curvature.structure == "lowrank":
        raise IncompatibleError(
            "A low-rank Laplace posterior cannot serve as a prior. Fit the source with "
            "structure='kron', 'diag' or 'full'."
        )
    if temperature is None:
        gaussian = isinstance(posterior, GaussianPosterior)
        temperature = posterior.record.fitting_temperature if gaussian else 1.0
        if temperature is None:
            raise SettingError(
                "This posterior has no record of the temperature at which its sampled networks "
                "fit. Give one, as in as_prior(temperature=0.1), or fit it again."
            )
    check_positive("as_prior(temperature=...)", temperature)
    model, weights = posterior.model, posterior.start(0)
    source = _source(model, weights)
    errors: dict[Block, float] = {}
    if isinstance(posterior, MeanFieldPosterior):
        priors = _from_mean_field(posterior, weights, float(temperature), source)
    elif isinstance(posterior.curvature, BlockwiseCurvature):
        priors, errors = _from_blocks(posterior, weights, float(temperature), source)
    else:
        priors = _from_full(posterior, weights, float(temperature), source)
    learned = _by_name(model, priors, weights, source, fresh_head)
    learned.temperature = float(temperature)
    learned.kl_error = sum(e for block, e in errors.items() if not (fresh_head and block.last))
    return learned


@torch.no_grad()
@torch.inference_mode(False)
def centered_prior(
    source: Posterior | nn.Module, scale: float, *, fresh_head: bool = False
) -> LearnedPrior:
    """Return N(source's weights, scale²) on every weight: the baseline for a learned prior.

    Args:
        source: A network, or a posterior: its mode or mean, or else its first chain's last draw.
            A posterior's `Point()` and `Frozen()` weights stay frozen at its values.
        scale: The standard deviation.
        fresh_head: Give the last layer `Isotropic()`, as it gets anyway if its shape changes.
    """
    check_positive("centered_prior(scale=...)", scale)
    if isinstance(source, Posterior):
        model, weights = source.model, source.start(0)
        origin = _source(model, weights)
    elif isinstance(source, nn.Module):
        model = BNN(source, likelihood=Categorical())  # for its blocks alone
        weights = model.network.state_dict({})
        origin = _source(model, weights, "it is centred on a network that was trained elsewhere")
    else:
        raise SettingError(
            f"centered_prior needs a posterior or a network, not a {type(source).__name__}."
        )
    priors: dict[Block, Prior] = {
        block: MatrixNormal(block.to_matrix(weights), scale, source=origin)
        for block in model.random_blocks()
    }
    return _by_name(model, priors, weights, origin, fresh_head)


def _source(
    model: BNN, weights: Values, doubt: str = "its source has no record of the rows that it saw"
) -> Source:
    known = model.provenance
    seen = (Exposure("", doubt=doubt),) if known is None else known.prior + known.posterior
    buffers = model.network.module.named_buffers()
    return Source(seen, {name: weights.get(name, buffer).clone() for name, buffer in buffers})


def _by_name(
    model: BNN, priors: Mapping[Block, Prior], weights: Values, source: Source, fresh_head: bool
) -> LearnedPrior:
    learned = LearnedPrior()
    for block in model.plan:
        if fresh_head and block.last:
            prior: Prior = Isotropic()
        elif block in priors:
            prior = priors[block]
        else:
            own = {n: b for n, b in source.buffers.items() if n.rpartition(".")[0] == block.module}
            prior = Inherited(own | {name: weights[name] for name in block.shapes}, source)
        learned.update(dict.fromkeys(block.shapes, prior))
    return learned


def _from_blocks(
    posterior: GaussianPosterior, weights: Values, temperature: float, source: Source
) -> tuple[dict[Block, Prior], dict[Block, float]]:
    """Each block's sites are U (Z / √D) Vᵀ. A Kronecker block's D becomes an outer product."""
    assert isinstance(posterior.curvature, BlockwiseCurvature)
    latents, (precisions, scale) = Latents(posterior.model), posterior.precision_terms()
    priors: dict[Block, Prior] = {}
    diagonal, errors = {}, {}
    for block, basis, precision in zip(
        latents.blocks.blocks, posterior.curvature.bases, precisions, strict=True
    ):
        values = (precision + scale * basis.values) / temperature
        if basis.right is None:
            diagonal[block] = values.rsqrt()
            continue
        by_row, by_column, errors[block] = separate(values)
        mean = block.to_matrix(weights)
        root = _own_root(posterior.model.plan[block], mean)
        row_scale, column_scale = root.side_scales()
        if basis.left is None:
            left, by_row = root.left, by_row / row_scale.square()
        else:
            left = _compose(root.left, row_scale, basis.left).to(mean)
        right = _compose(root.right, column_scale, basis.right).mul_(by_column.rsqrt()).to(mean)
        priors[block] = MatrixNormal(mean, by_row.rsqrt()[:, None], left, right, source=source)
    return priors | _rescaled(posterior.model, diagonal, weights, source), errors


def _from_mean_field(
    posterior: MeanFieldPosterior, weights: Values, temperature: float, source: Source
) -> dict[Block, Prior]:
    model, scales = posterior.model, {}
    like = next(model.network.module.parameters())
    for block in model.random_blocks():
        prior = model.plan[block]
        sites = prior.sites(block, like)
        whitened = isinstance(prior, MatrixNormal | JointNormal)
        names = [white_name(name) if whitened else name for name in block.shapes]
        real = all(site.entry.support is torch.distributions.constraints.real for site in sites)
        if [site.name for site in sites] != names or not real:
            raise IncompatibleError(
                f"Under {prior.describe(block)}, the posterior of the weights of {block.name!r} is "
                f"not Gaussian, so it cannot serve as a prior. {_BASELINE}"
            )
        own = dict(zip(block.shapes, (posterior.scale[name] for name in names), strict=True))
        scales[block] = block.to_matrix(own).double() * math.sqrt(temperature)
    return _rescaled(model, scales, weights, source)


def _rescaled(
    model: BNN, scales: Mapping[Block, Tensor], weights: Values, source: Source
) -> dict[Block, Prior]:
    """Return the exact priors of blocks whose sites are independent, with these deviations."""
    priors: dict[Block, Prior] = {}
    whitening = Latents(model).whitening if any(_is_joint(model, b) for b in scales) else None
    for joint in whitening.joint if whitening else ():
        layout = joint.layout
        deviations = layout.from_matrices([scales[block] for block in layout.blocks])
        root = (joint.matrix * (joint.scale * deviations)).to(joint.matrix).contiguous()
        prior = JointNormal({name: weights[name] for name in layout.shapes}, root, source=source)
        priors |= dict.fromkeys(layout.blocks, prior)
    for block in scales.keys() - priors.keys():
        mean = block.to_matrix(weights)
        own = _own_root(model.plan[block], mean)
        scale = (own.scale * scales[block]).to(mean)
        priors[block] = MatrixNormal(mean, scale, own.left, own.right, source=source)
    return priors


def _from_full(
    posterior: GaussianPosterior, weights: Values, temperature: float, source: Source
) -> dict[Block, Prior]:
    latents = Latents(posterior.model)
    rows = posterior.covariance.root()  # the covariance is rowsᵀ rows
    rows = rows if latents.whitening is None else latents.whitening.push(rows)
    layout = BlockLayout(sorted(latents.blocks.blocks, key=lambda block: block.last))
    # QR gives the Cholesky factor without squaring the condition number.
    upper = torch.linalg.qr(layout.flatten(latents.blocks.unflatten(rows)), mode="r").R
    root = upper.T * (upper.diagonal().sign() * math.sqrt(temperature))
    mean = {name: weights[name] for name in layout.shapes}
    prior = JointNormal(mean, root.to(posterior.model.network.dtype).contiguous(), source=source)
    return dict.fromkeys(layout.blocks, prior)


def _is_joint(model: BNN, block: Block) -> bool:
    return isinstance(model.plan[block], JointNormal)


def _own_root(prior: Any, like: Tensor) -> KroneckerRoot:
    if isinstance(prior, MatrixNormal):
        return prior.root(like)
    return KroneckerRoot(None, None, like.new_ones(1, 1))


def _compose(outer: Tensor | None, scale: Tensor, inner: Tensor) -> Tensor:
    """Return outer diag(scale) inner as a new float64 matrix."""
    product = scale[:, None] * inner
    return product if outer is None else outer.double() @ product
