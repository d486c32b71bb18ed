import json

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

from pyrobnn.arviz_compat import arviz
from pyrobnn.diagnostics import to_arviz
from tests.diagnostics import linear

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")

DATA = linear.regression_rows(150, 0)  # more than one chunk of rows


def test_the_groups_hold_the_draws_in_order():
    draws = linear.exact_draws(DATA, 3, 40)
    result = to_arviz(linear.regression_posterior(DATA, draws), DATA)
    means = (draws[..., :2] @ DATA[0].T + draws[..., 2:]).numpy()
    expected = stats.norm.logpdf(DATA[1], means, linear.NOISE)
    assert result.log_likelihood["y"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(result.log_likelihood["y"], expected)
    np.testing.assert_allclose(result.posterior["total_log_likelihood"], expected.sum(-1))
    probes = result.posterior["prediction"]
    np.testing.assert_allclose(probes, means[..., probes.probe_row])
    np.testing.assert_array_equal(result.observed_data["y"], DATA[1])
    noise = result.posterior_predictive["y"].values - means
    assert (noise.mean(), noise.std()) == pytest.approx((0, linear.NOISE), abs=0.015)


def test_a_classifier_is_probed_by_the_log_odds_of_its_top_class():
    data = linear.classification_rows(20, 0)
    post = linear.classification_posterior(data)
    probs = post.predictive_draws(data[0]).outputs.double().softmax(-1)
    top = probs[:, :, torch.arange(20), probs.mean((0, 1)).argmax(-1)]
    np.testing.assert_allclose(to_arviz(post, data).posterior["prediction"], top.logit(), atol=1e-9)


def test_thinned_rows_keep_their_numbers():
    post = linear.regression_posterior(DATA)
    whole, some = to_arviz(post, DATA), to_arviz(post, DATA, max_rows=10)
    rows = some.observed_data["row"].values
    assert len(rows) == 10
    assert rows.max() > 10
    np.testing.assert_allclose(some.log_likelihood["y"], whole.log_likelihood["y"].sel(row=rows))


def test_a_point_estimate_is_repeated_and_its_loo_is_flagged():
    data = linear.regression_rows(10, 0)
    post = linear.point_posterior(data)
    result = to_arviz(post, data)
    own = post.predict(data[0]).log_prob(data[1]).expand(1, 100, 10)
    np.testing.assert_allclose(result.log_likelihood["y"], own, atol=1e-8)
    assert len(np.unique(result.posterior_predictive["y"])) == 1000
    assert (arviz().loo(result, pointwise=True).pareto_k > 1).all()


def test_loo_runs_on_a_saturated_classifier():
    x, y = 100 * torch.eye(3), torch.arange(3)
    result = to_arviz(linear.classification_posterior((x, y)), (x, y))
    assert (arviz().loo(result, pointwise=True).pareto_k < 0.5).all()


def test_netcdf_keeps_statistics_and_the_record(tmp_path):
    post = linear.regression_posterior(DATA, notes=("温度",), learned={"none": None})
    post.sample_stats = {"diverging": torch.rand(4, 100) < 0.1, "a/b": torch.rand(4, 100, 2)}
    result = to_arviz(post, DATA, max_rows=20)
    result.to_netcdf(tmp_path / "post.nc")
    with xr.open_datatree(tmp_path / "post.nc") as loaded:
        assert len(loaded.children) == 5
        np.testing.assert_array_equal(loaded.log_likelihood["y"], result.log_likelihood["y"])
        np.testing.assert_array_equal(
            loaded.sample_stats["diverging"], post.sample_stats["diverging"]
        )
        assert loaded.sample_stats["a.b"].shape == (4, 100, 2)
        record = json.loads(loaded.posterior.attrs["pyrobnn"])
    assert (record["notes"], record["learned"], record["has_chains"]) == (
        ["温度"],
        {"none": None},
        True,
    )
