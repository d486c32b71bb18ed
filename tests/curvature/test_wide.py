"""Kronecker factors at low rank, against dense algebra and against the whole factors."""

import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.curvature import wide
from pyrobnn.curvature.kronecker import decompose


def dense(factor):
    return factor[:-1].T @ factor[:-1] + factor[-1].diag()


def test_a_sketch_keeps_the_trace_and_the_top_eigenpairs():
    rows = torch.randn(600, 50, dtype=torch.float64) * (0.05 + 0.5 ** torch.arange(50))
    sketch = wide.Sketch(3, rows)
    for some in rows.split(37):
        sketch.add(some)
    factor, gram = wide.truncated(sketch.root, sketch.total, 3), rows.T @ rows
    values, basis = wide.decompose_wide(factor)
    torch.testing.assert_close(
        values[:3], torch.linalg.eigvalsh(gram).flip(0)[:3], rtol=0.01, atol=0
    )
    torch.testing.assert_close(wide.trace(factor), gram.trace())
    torch.testing.assert_close(basis @ values.diag() @ basis.T, dense(factor))
    torch.testing.assert_close(
        dense(wide.weighted_sum(factor, 2.0, factor, 0.5)), 2.5 * dense(factor)
    )


def test_factors_of_low_rank_lose_nothing():
    net = nn.Sequential(
        nn.Linear(30, 2, bias=False), nn.Linear(2, 30, bias=False), nn.Linear(30, 3)
    )
    x = torch.randn(90, 3).double() @ torch.randn(3, 30).double()
    priors = {"2": pb.Frozen(), "*": pb.Isotropic(0.7)}
    model, new = pb.BNN(net.double(), priors, likelihood=pb.Gaussian(0.5)), torch.randn(5, 30)
    cut, whole = (
        pb.fit(model, (x, x[:, :3]), pb.Laplace(structure="kron", rank=rank), pretrained=True)
        for rank in (3, None)
    )
    assert (
        cut.curvature.tensors()["columns/0"].shape
        == cut.curvature.tensors()["rows/1"].shape
        == (4, 30)
    )
    torch.testing.assert_close(cut.joint(new), whole.joint(new))
    torch.testing.assert_close(cut.predict(new).std, whole.predict(new).std)
    torch.testing.assert_close(cut.log_evidence, whole.log_evidence)
    torch.testing.assert_close(cut.sample(3), whole.sample(3))
    torch.testing.assert_close(cut.as_prior().kl_error, whole.as_prior().kl_error)


def test_a_factor_with_rows_of_zeros_has_a_whole_eigenbasis():
    rows = torch.randn(30, 12, dtype=torch.float64) * (torch.arange(12) % 3 == 1)
    values, vectors = decompose(rows.T @ rows)
    torch.testing.assert_close(vectors * values @ vectors.T, rows.T @ rows)
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(12).double())
