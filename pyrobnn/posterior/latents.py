"""The sites of a model whose priors are all Gaussian, as one vector of independent normals."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyrobnn.curvature import Linearization
from pyrobnn.curvature.autodiff.whitening import Whitening
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.models import BNN
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.models.priors.matrix_normal import MatrixNormal
from pyrobnn.network import Block, Layout


class Latents:
    """Where Laplace and diffusion work. Under `Isotropic`, the sites are the weights themselves.

    Attributes:
        blocks: The flat order of the random weights.
        sites: The same order and shapes, under the sites' names.
        whitening: The linear part of the map from sites to weights; `None` if it is the identity.
    """

    def __init__(self, model: BNN) -> None:
        self._model = model
        self.blocks = BlockLayout(model.random_blocks())
        self.sites = Layout({site.name: site.shape for site in model.sites()})
        self.whitening = _whitening(model, self.blocks)

    def mode(self) -> Tensor:
        """Return the sites' values at the network's own weights, (P,)."""
        return self.sites.flatten(self._model.initialize(self._model.network.weights))

    def squares(self) -> Tensor:
        """Return the squared norm of `mode` within each block, in float64."""
        return self.blocks.block_sums(self.mode().double().square())

    def linearization(self, weights: Mapping[str, Tensor] | None = None) -> Linearization:
        """Expand the network in the sites, around `weights` or its own."""
        network = self._model.network
        weights = network.weights if weights is None else weights
        return Linearization(network, weights, self.blocks.blocks, self.whitening)


def prior_precision(model: BNN) -> Tensor:
    """Return the prior precision of each random block's sites, in float64."""
    scales = [model.plan[block].gaussian_scale(block) for block in model.random_blocks()]
    return torch.tensor(scales, dtype=torch.float64, device=model.network.device) ** -2


def _whitening(model: BNN, layout: BlockLayout) -> Whitening | None:
    like = model.network.like
    single = {}
    groups: dict[int, tuple[JointNormal, list[Block]]] = {}
    for block in layout.blocks:
        prior = model.plan[block]
        if isinstance(prior, MatrixNormal):
            single[block] = prior.root(like)
        elif isinstance(prior, JointNormal):
            groups.setdefault(id(prior.root), (prior, []))[1].append(block)
    joint = tuple(prior.root_over(blocks, like) for prior, blocks in groups.values())
    return Whitening(layout, single, joint) if single or joint else None
