"""Sums of Kronecker products and their Gaussians, against dense algebra. m is never n."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import pyrobnn as pb
from pyrobnn.curvature.kronecker import separate
from pyrobnn.curvature.structures import kronecker_sums
from pyrobnn.curvature.structures.kronecker_sums import nearest_product


def gram(size, rank=None):
    root = torch.randn(size, rank or 2 * size, dtype=torch.float64)
    return root @ root.T / size


def dense(terms, mean=None):
    precision = sum(torch.kron(rows, columns) for rows, columns in terms)
    mean = torch.zeros_like(precision[0]) if mean is None else mean.flatten()
    return MultivariateNormal(mean, precision_matrix=precision)


def test_one_and_two_terms_have_the_dense_kl_density_and_covariance():
    singular, definite = (gram(2, 1) / 0.3, gram(4, 2)), (gram(2) / 0.3, gram(4))
    eyes = torch.eye(2).double() / 0.49, torch.eye(4).double()
    sums = [[singular, definite], [definite, singular], [(gram(2), gram(4))], [eyes]]
    means = torch.randn(4, 2, 4).double()
    priors = [pb.MatrixNormal.from_precision(*pair) for pair in zip(means[:3], sums, strict=False)]
    priors.append(pb.MatrixNormal(means[3], 0.7))
    exact = [dense(*pair) for pair in zip(sums, means, strict=True)]
    for first, p in zip(priors, exact, strict=True):
        for second, q in zip(priors, exact, strict=True):
            assert first.kl_divergence(second) == pytest.approx(
                float(kl_divergence(p, q)), abs=1e-9
            )

    model = pb.BNN(nn.Linear(3, 2).double(), priors[0], likelihood=pb.Gaussian())
    (block,), sites = model.plan, model.sites()
    values = {site.name: site.distribution.sample((20_000,)) for site in sites}
    drawn = block.to_matrix(model.weights(values)).flatten(1)
    white = torch.linalg.solve(exact[0].scale_tril, (drawn - exact[0].mean).T)
    assert (white.cov() - torch.eye(8)).abs().max() < 0.04
    own = sum(site.distribution.log_prob(values[site.name]) for site in sites)
    assert (own - exact[0].log_prob(drawn)).std() < 1e-9  # equal up to the constant Jacobian


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_power_method_leaves_the_tail_of_the_svd(count):
    terms = [(gram(3), gram(5)), *((gram(3, 1), gram(5, 2)) for _ in range(count - 1))]
    found = nearest_product(terms)
    matrix = sum(torch.outer(rows.flatten(), columns.flatten()) for rows, columns in terms)
    tail = float(torch.linalg.svdvals(matrix)[1:].norm() / matrix.norm())
    residual = matrix - torch.outer(found.rows.flatten(), found.columns.flatten())
    assert float(residual.norm() / matrix.norm()) == pytest.approx(tail, abs=1e-9)
    assert found.frobenius_error == pytest.approx(tail, abs=1e-7)
    assert found.kl_error == pytest.approx(
        float(kl_divergence(dense([found[:2]]), dense(terms))), abs=1e-8
    )
    assert all(torch.linalg.eigvalsh(factor)[0] > 0 for factor in found[:2])


def test_a_tiny_frobenius_error_can_hide_a_large_kl(monkeypatch):
    terms = [(30 * gram(10, 5), 30 * gram(20, 8)), (torch.eye(10), torch.eye(20))]
    found = nearest_product(terms)
    assert found.frobenius_error < 0.01 and found.kl_error > 1000
    monkeypatch.setattr(kronecker_sums, "_EXACT_SIZE", 0)
    assert nearest_product(terms).kl_error == pytest.approx(found.kl_error, rel=0.15)


def test_no_outer_product_is_nearer_in_kl_than_the_separated_one():
    values = 1 + torch.outer(torch.rand(3), 50 * torch.rand(5) ** 3).double()
    rows, columns, error = separate(values)
    for _ in range(20):
        moved = (v * (1 + 0.01 * torch.randn_like(v)) for v in (rows, columns))
        ratio = values / torch.outer(*moved)
        assert 0 < error < (ratio - 1 - ratio.log()).sum() / 2


@pytest.mark.parametrize(
    ("ranks", "text"), [([3, 3, 3], "nearest_product"), ([1, 1], "positive definite"), ([], "pair")]
)
def test_sums_without_an_exact_form_are_refused(ranks, text):
    terms = [(gram(2), gram(3, rank)) for rank in ranks]
    with pytest.raises(pb.SettingError, match=text):
        pb.MatrixNormal.from_precision(torch.zeros(2, 3), terms)
