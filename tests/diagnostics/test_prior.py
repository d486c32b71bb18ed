import numpy as np
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.diagnostics.prior_check import check_prior
from tests import problems


def test_a_linear_prior_gives_its_closed_form_across_chunks_of_rows():
    x, y = problems.X.repeat(40, 1), problems.Y.repeat(40)
    made = check_prior(problems.linear_model(), (x, y), num_samples=3000).replicated
    design = problems.DESIGN.numpy()
    np.testing.assert_allclose(
        np.cov(made[:, [0, 1, -2, -1]].T), design @ design.T + 0.25 * np.eye(4), atol=0.3
    )


def test_the_seed_decides_and_the_global_stream_stays():
    model, data = problems.linear_model(), (problems.X, problems.Y)
    state = torch.get_rng_state()
    first, again, other = (check_prior(model, data, seed=s).replicated for s in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.parametrize("name", problems.TASKS)
def test_default_priors_suit_standard_data(name):
    net, likelihood, data = problems.task(name)
    assert check_prior(pb.BNN(net, likelihood=likelihood), data).warnings == ()


def test_a_prior_at_odds_with_the_data_is_called_out():
    x, y = problems.regression(50)
    model, far = pb.BNN(problems.small_net(), likelihood=pb.Gaussian()), (x, 500 + y)
    assert check_prior(model, far).warnings == ()
    given = pb.BNN(problems.small_net(), pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
    assert "mean is 500" in check_prior(given, far).warnings[0]
    preprocessing = pb.Preprocessing.learn(*far, "regression")
    check = check_prior(model, far, preprocessing=preprocessing)
    assert check.warnings == ()
    assert check.table.loc["mean", "median"] == pytest.approx(500, abs=0.5)
    wide = pb.BNN(problems.small_net(), pb.Isotropic(30.0), likelihood=pb.Gaussian())
    assert "times as far" in repr(check_prior(wide, (x, y)))
    counts = check_prior(wide.replace(likelihood=pb.Poisson()), (x, y.abs().round()))
    assert counts.replicated.min() == 0 < 1e18 < counts.table.loc["mean", "high"]
    prior = {"bias": pb.Isotropic(50.0), "*": pb.Isotropic()}
    biased = pb.BNN(nn.Linear(3, 3), prior, likelihood=pb.Categorical())
    assert (
        "100% of the rows one class" in check_prior(biased, problems.classification()).warnings[0]
    )
    with pytest.raises(pb.IncompatibleError, match="no prior over networks"):
        check_prior(pb.BNN(nn.Linear(3, 1), pb.Point(), likelihood=pb.Gaussian()), (x, y))
