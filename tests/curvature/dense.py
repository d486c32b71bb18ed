"""Dense float64 references, built with plain autograd, for the curvature tests."""

from functools import cache

import torch
from torch.nn import functional as F

from pyrobnn.curvature import DiagonalHessian, Linearization, SoftmaxHessian, compute_curvature
from pyrobnn.data.inputs.arguments import num_rows, take
from pyrobnn.network import Network, find_blocks
from tests import zoo

STRUCTURES = ("full", "diag", "kron", "lowrank")
UNIT = DiagonalHessian(torch.ones_like)


def linearize(net, blocks=None):
    network = Network(net)
    return Linearization(network, network.weights, blocks or find_blocks(net))


def batched(x, size):
    return lambda: (take(x, slice(i, i + size)) for i in range(0, num_rows(x), size))


def close(actual, expected, tolerance=1e-9):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def matrix_of(curvature):
    """Assemble the P × P matrix that a curvature's saved tensors stand for."""
    tensors, layout = curvature.tensors(), curvature.layout
    if curvature.structure == "full":
        return tensors["matrix"]
    if curvature.structure == "lowrank":
        vectors = tensors["eigenvectors"].double()
        return vectors.T * tensors["eigenvalues"] @ vectors
    matrix = torch.zeros(layout.size, layout.size, dtype=torch.float64)
    indices = layout.unflatten(torch.arange(layout.size))
    for block in layout.blocks:
        if f"diagonal/{block.name}" in tensors:
            part = tensors[f"diagonal/{block.name}"].flatten().diag()
        else:
            rows = tensors[f"rows/{block.name}"]
            part = torch.kron(
                rows.diag() if rows.ndim == 1 else rows, tensors[f"columns/{block.name}"]
            )
        index = block.to_matrix(indices).flatten()
        matrix[index[:, None], index] = part
    return matrix


class Problem:
    """A network of the zoo with its dense Jacobian and GGN."""

    def __init__(self, name, choose=None):
        self.net, self.x = zoo.build(name)
        blocks = find_blocks(self.net)
        self.lin = linearize(self.net, choose(blocks) if choose else blocks)
        self.output = zoo.call(self.net, self.x).detach()
        self.jacobian = zoo.dense_jacobian(self.net, self.x, self.lin.layout.shapes)
        if self.output.ndim > 1:
            self.hessian = SoftmaxHessian(1)
            loss = lambda f: -F.log_softmax(f, 1)[:, 0].sum()  # noqa: E731
        else:
            self.hessian, loss = DiagonalHessian(torch.exp), lambda f: f.exp().sum()
        size = self.output.numel()
        middle = torch.autograd.functional.hessian(loss, self.output).reshape(size, size)
        flat = self.jacobian.flatten(0, 1)
        self.ggn = flat.T @ middle @ flat
        self.batches = batched(self.x, 6)  # the last batch has one row

    def curvature(self, structure, **options):
        return compute_curvature(structure, self.lin, self.batches, self.hessian, **options)


problem = cache(Problem)
