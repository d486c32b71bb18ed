"""What holds whichever method is used: fits stay apart, and ArviZ gets unscaled likelihoods."""

from dataclasses import replace

import numpy as np
import pytest
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pyrobnn as pb
from pyrobnn.arviz_compat import arviz
from tests.compatibility import METHODS, NEEDED_PRIORS
from tests.problems import regression, small_net, summary

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")


def test_two_models_with_the_same_names_do_not_meet():
    x, y = regression()
    first, second = (
        pb.BNN(small_net(), {"0": pb.Point(), "*": pb.Isotropic()}, likelihood=pb.Gaussian())
        for _ in range(2)
    )
    method = pb.VI(guide=AutoNormal, epochs=3)  # the one route through Pyro's parameter store
    post = pb.fit(first, (x, y), method)
    alone = summary(post.predict(x))
    assert not summary(pb.fit(second, (x, -y), method).predict(x)).equal(alone)
    assert summary(post.predict(x)).equal(alone)
    assert summary(pb.fit(first, (x, y), method).predict(x)).equal(alone)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("diffusion", {}),
        ("swag", {}),
        ("px-sghmc", {"batch_size": 5, "temperature": 0.1, "step_size": None}),
        ("low-rank-vi", {"batch_size": 5, "kl_weight": 0.1}),
    ],
)
def test_the_other_methods_go_to_arviz_unscaled(name, settings):
    x, y = regression(12)
    model = pb.BNN(small_net(), NEEDED_PRIORS.get(name, pb.Isotropic()), likelihood=pb.Gaussian(2))
    method = replace(METHODS[name], **settings)
    post = pb.fit(model, (x, y), replace(method, num_samples=20) if name == "px-sghmc" else method)
    data = pb.diagnostics.to_arviz(post, (x, y))
    found = data["log_likelihood"]["y"]
    assert found.dims == ("chain", "draw", "row")
    assert np.allclose(found, stats.norm(data["posterior"]["prediction"], 2).logpdf(y))
    assert np.isfinite(arviz().loo(data, pointwise=True).se)


def test_no_rows_are_refused():
    x, y = regression()
    with pytest.raises(pb.DataError, match="no rows"):
        pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), (x[:0], y[:0]))
