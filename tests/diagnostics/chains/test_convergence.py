import numpy as np
import pytest
import xarray

from pyrobnn import arviz_compat
from pyrobnn.inference.chains.convergence import convergence


def independent(*shape):
    return np.random.default_rng(0).normal(size=shape)


def autoregressive(correlation, *shape):
    values = independent(*shape)
    for step in range(1, shape[1]):
        values[:, step] *= np.sqrt(1 - correlation**2)
        values[:, step] += correlation * values[:, step - 1]
    return values


def test_independent_draws_pass_even_over_many_columns():
    found = convergence({"prediction": independent(4, 250, 100)})
    assert found.status == "converged"
    assert found.rhat == pytest.approx(1, abs=0.01)


def apart(gap):
    return independent(2, 1000, 1) + np.array([0, gap])[:, None, None]


def sticky_tails():
    """Independent draws whose lowest 5% come in one run in each half of a chain."""
    values = np.sort(independent(8, 500), axis=1)
    values[:, 25:] = np.random.default_rng(1).permuted(values[:, 25:], axis=1)
    return values.reshape(4, 1000, 1)


@pytest.mark.parametrize(
    ("draws", "status"),
    [
        (apart(0.0), "converged"),
        (apart(0.3), "nearly converged"),
        (independent(4, 70, 1), "nearly converged"),
        (sticky_tails(), "nearly converged"),
        (apart(1.0), "unmixed"),
    ],
    ids=["agree", "R-hat", "ESS", "tail ESS", "apart"],
)
def test_converged_means_what_arviz_means(draws, status):
    az, values = arviz_compat.arviz(), xarray.Dataset({"v": (("chain", "draw"), draws[..., 0])})
    sizes = (
        az.ess(values, method="bulk")["v"],
        az.ess(values, method="tail", prob=(0.05, 0.95))["v"],
    )
    passes = az.rhat(values)["v"] < 1.01 and min(sizes) > 100 * len(draws)
    assert convergence({"prediction": draws}).status == status
    assert bool(passes) == (status == "converged")


def test_ess_matches_the_autoregressive_formula():
    found = convergence({"prediction": autoregressive(0.8, 4, 5000, 1)})
    assert found.ess == pytest.approx(20000 * 0.2 / 1.8, rel=0.15)


def test_tail_ess_is_the_same_under_both_arviz_lines():
    found = convergence({"prediction": independent(4, 100, 1)}).mixing["prediction"]
    assert found.ess_tail == pytest.approx(415.5, abs=0.1)  # as ArviZ 0.23 defines it


def test_chains_apart_in_the_noise_alone_are_unmixed():
    noise = independent(4, 100, 1) + np.arange(4)[:, None, None]
    found = convergence({"prediction": independent(4, 100, 3), "noise_scale": noise})
    assert found.status == "unmixed"
    assert found.mixing["prediction"].rhat < 1.05 < found.mixing["noise_scale"].rhat


def test_a_lone_chain_is_split():
    chain = independent(1, 401, 2)
    assert convergence({"prediction": chain}).status == "converged"
    chain[:, 200:, 1] += 2
    found = convergence({"prediction": chain})
    assert (found.status, found.mixing["prediction"].worst) == ("unmixed", 1)


def test_chains_that_agree_but_are_few_are_sparse():
    assert convergence({"prediction": independent(2, 30, 1)}).status == "sparse"


def test_constants_are_left_out_and_do_not_flatter():
    predictions = np.concatenate([np.ones((4, 100, 20)), autoregressive(0.98, 4, 100, 1)], axis=2)
    found = convergence({"prediction": predictions, "noise_scale": np.ones((4, 100, 1))})
    assert list(found.mixing) == ["prediction"]
    assert found.status == "unmixed"
    assert found.ess < 30


@pytest.mark.parametrize(
    ("status", "predictions"),
    [
        ("short", independent(4, 3, 2)),
        ("stuck", np.ones((4, 50, 2))),
        ("stuck", np.ones((4, 50, 2)) * np.arange(4)[:, None, None]),
        ("stuck", np.concatenate([independent(3, 50, 2), np.zeros((1, 50, 2))])),
        ("broken", np.where(np.arange(50)[:, None] == 7, np.nan, independent(4, 50, 2))),
    ],
)
def test_chains_that_cannot_be_judged_get_no_numbers(status, predictions):
    found = convergence({"prediction": predictions})
    assert found.status == status
    assert np.isnan([found.rhat, found.ess]).all()
