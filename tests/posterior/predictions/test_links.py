import math
from typing import get_args

import pytest
import torch

from pyrobnn.posterior.predictions.links import Link, link_log_probs, monte_carlo, spread_cost


def gaussians(rows, classes, variance):
    root = torch.randn(rows, classes, classes).double() * math.sqrt(variance / classes)
    return 2 * torch.randn(rows, classes).double(), root


@pytest.mark.parametrize(
    ("classes", "variance"), [(2, 10), (3, 10), (10, 1), (10, 10), (10, 100), (100, 10)]
)
def test_the_default_link_is_near_long_monte_carlo(classes, variance):
    mean, root = gaussians(4, classes, variance)
    draws = (mean.float()[:, None] + torch.randn(100_000, classes) @ root.float().mT).softmax(-1)
    log_probs, expected_entropy = monte_carlo(mean, root @ root.mT)
    assert (log_probs.exp() - draws.mean(1)).abs().sum(1).mean() / 2 < 0.02
    assert (expected_entropy - torch.special.entr(draws).sum(-1).mean(1)).abs().max() < 0.03


@pytest.mark.parametrize("link", ["mc", "centered_probit", "pairwise_probit"])
def test_a_common_shift_of_the_logits_changes_nothing(link):
    mean, root = gaussians(5, 4, 2)
    covariance = root @ root.mT
    shifted = link_log_probs(link, mean + 30, covariance + 1e6)
    assert torch.allclose(shifted, link_log_probs(link, mean, covariance), atol=1e-6)


@pytest.mark.parametrize("link", [link for link in get_args(Link) if "bridge" not in link])
def test_without_variance_a_link_is_the_softmax(link):
    mean = 40 * torch.randn(6, 4)
    assert torch.allclose(
        link_log_probs(link, mean, torch.zeros(6, 4, 4)), mean.log_softmax(1), atol=1e-4
    )


def test_the_pairwise_probit_of_two_classes_is_the_binary_probit():
    mean, root = gaussians(5, 2, 10)
    variance = (root[:, 1] - root[:, 0]).square().sum(1)
    expected = ((mean[:, 1] - mean[:, 0]) / (1 + math.pi * variance / 8).sqrt()).sigmoid()
    assert torch.allclose(
        link_log_probs("pairwise_probit", mean, root @ root.mT)[:, 1].exp(), expected
    )


@pytest.mark.parametrize("link", get_args(Link))
def test_a_row_does_not_depend_on_the_rows_beside_it(link):
    mean, root = gaussians(6, 5, 10)
    covariance = root @ root.mT * torch.logspace(-3, 2, 6)[:, None, None]
    together = link_log_probs(link, mean, covariance)
    alone = torch.cat(
        [link_log_probs(link, m[None], c[None]) for m, c in zip(mean, covariance, strict=True)]
    )
    assert torch.allclose(together, alone)


def test_the_cost_of_a_small_spread_is_the_quadratic_one():
    mean, root = gaussians(5, 4, 1e-4)
    probs, covariance = mean.softmax(1), root @ root.mT
    hessian = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    expected = (hessian * covariance).sum((1, 2)) / 2
    assert torch.allclose(spread_cost(mean, covariance), expected, rtol=0.05)
