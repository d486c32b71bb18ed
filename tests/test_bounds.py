"""The PAC-Bayes formulas, against worked values and simulation."""

import math

import numpy as np
import pytest

from pyrobnn import bounds

CASE = 0.1, 1000.0, 10_000, 0.05


def test_worked_values():
    corrected = bounds.kl_inverse(0.1, math.log(2 / 0.01) / 1000)
    found = [
        bounds.mcallester(*CASE),
        bounds.catoni(*CASE, rate=1),
        bounds.catoni(*CASE),
        bounds.kl_bound(*CASE),
        corrected,
        bounds.kl_bound(corrected, *CASE[1:]),
    ]
    expected = [0.324532, 0.287152, 0.282712, 0.283299, 0.133679, 0.328876]
    assert found == pytest.approx(expected, abs=1e-6)


def test_the_best_rate_attains_catonis_minimum():
    rate = bounds.catoni_rate(*CASE)
    assert bounds.catoni(*CASE, rate=rate) == pytest.approx(bounds.catoni(*CASE))
    assert all(bounds.catoni(*CASE, rate=rate * f) > bounds.catoni(*CASE) for f in (0.9, 1.1))


def test_the_inverse_at_its_ends():
    assert bounds.kl_inverse(0.0, 0.3) == pytest.approx(1 - math.exp(-0.3))
    assert bounds.kl_inverse(1.0, 0.0) == bounds.kl_inverse(0.2, math.inf) == 1.0
    assert bounds.kl_inverse(0.2, math.nan) == 1.0
    assert bounds.bernoulli_kl(0.3, bounds.kl_inverse(0.3, 0.01)) >= 0.01


@pytest.mark.parametrize("mean", [0.02, 0.3, 0.8])
def test_the_monte_carlo_bound_fails_no_more_often_than_it_says(mean):
    """Coin flips are the worst case, and their number of heads gives the exact chance."""
    flips, failure = 40, 0.0
    for heads in range(flips + 1):
        if bounds.mean_upper_bound([1.0] * heads + [0.0] * (flips - heads), 0.2) < mean:
            failure += math.comb(flips, heads) * mean**heads * (1 - mean) ** (flips - heads)
    assert failure <= 0.2
    assert failure > 0.001 or mean < 0.1


def test_groups_of_rows_halve_the_margin_of_the_kl_correction():
    errors = np.random.default_rng(0).binomial(64, 0.03, 1000) / 64
    margin = bounds.mean_upper_bound(errors, 0.01) - errors.mean()
    assert 0 < margin < (bounds.kl_inverse(errors.mean(), math.log(100) / 1000) - errors.mean()) / 2
