"""Named parameters in ArviZ and in the report."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from scipy import stats

import pyrobnn as pb
from pyrobnn import diagnostics
from pyrobnn.arviz_compat import arviz
from tests.problems import QUICK, small_net
from tests.pyro_models import GROUPS, grouped_data, with_network

SHORT = pb.MCLMC(num_samples=30, num_chains=2, warmup_steps=10, steps_per_sample=5)


@pytest.fixture(scope="module")
def post():
    return pb.fit(
        with_network({"output": pb.Hierarchical(), "*": pb.Isotropic()}), grouped_data(), SHORT
    )


def test_a_models_sites_have_their_plates_labels_and_priors(post):
    names = list("abcdefgh")
    data = diagnostics.to_arviz(post, grouped_data(), coords={"group": names})
    named = {"spread", "noise", "level", "net.output.weight:scale"}
    assert set(data["posterior"].data_vars) == named | {"prediction", "total_log_likelihood"}
    assert set(data["prior"].data_vars) == named
    level = data["posterior"]["level"]
    assert level.dims == ("chain", "draw", "group") and level["group"].values.tolist() == names
    assert stats.kstest(data["prior"]["spread"][0], stats.halfnorm(scale=2).cdf).pvalue > 0.01
    # Each draw's noise is the one that its log likelihood was computed under.
    rows, y = data["posterior"]["prediction"].probe_row, grouped_data()[1].numpy()
    own = stats.norm(data["posterior"]["prediction"], data["posterior"]["noise"].values[..., None])
    assert np.allclose(data["log_likelihood"]["y"][..., rows], own.logpdf(y[rows]), atol=1e-3)
    with pytest.raises(pb.SettingError, match=f"'group' has {GROUPS} entries"):
        diagnostics.to_arviz(post, grouped_data(), coords={"group": names[1:]})


@pytest.mark.filterwarnings("ignore")
def test_arviz_summarises_and_plots_it(post, tmp_path):
    az, data = arviz(), diagnostics.to_arviz(post, grouped_data(), dims={"level": ["farm"]})
    table = az.summary(data)
    assert float(table.loc["level[2]", "mean"]) == pytest.approx(
        float(post.sample(60)["level"][:, 2].mean()), abs=0.06
    )
    az.plot_trace(data, var_names=["spread", "level"])
    (az.plot_ppc if az.__version__ < "1" else az.plot_ppc_dist)(data)
    assert len(pyplot.get_fignums()) >= 2
    pyplot.close("all")
    data.to_netcdf(str(tmp_path / "draws.nc"))
    assert az.from_netcdf(str(tmp_path / "draws.nc"))["prior"]["level"].dims[2] == "farm"


def test_a_bnns_noise_and_its_prior_are_in_the_targets_units():
    x, y = (
        torch.randn(30, 3),
        pd.DataFrame(
            np.random.default_rng(0).normal(size=(30, 2)) * [1e3, 1e5], columns=["a", "b"]
        ),
    )
    post = pb.fit(pb.BNN(small_net(2), pb.Hierarchical(), likelihood=pb.Gaussian()), (x, y), SHORT)
    data = diagnostics.to_arviz(post, (x, y))
    assert data["posterior"]["0.weight:scale"].shape == (2, 30, 1)
    noise = data["prior"]["noise_scale"].sel(noise_scale_dim_0="b")
    assert float(noise.median()) == pytest.approx(np.exp(-1) * y["b"].std(), rel=0.35)


def test_laplace_shows_its_tuned_scales_and_a_classifier_its_sampled_ones():
    data = torch.randn(30, 3), torch.arange(30) % 2
    tuned = pb.fit(pb.BNN(small_net(2), likelihood=pb.Categorical()), data, QUICK["laplace"])
    scale = diagnostics.to_arviz(tuned, data)["posterior"]["prior_scale"].sel(layer="2")
    assert (scale == tuned.record.learned["prior_scale"]["2"]).all()
    sampled = pb.fit(
        pb.BNN(small_net(2), pb.Hierarchical(), likelihood=pb.Categorical()), data, SHORT
    )
    found = diagnostics.to_arviz(sampled, data)["posterior"]["2.weight:scale"]
    assert np.allclose(found, sampled.draws["2.weight:scale"])


def test_the_report_has_a_table_and_says_how_far_off_the_chains_are(post, tmp_path):
    report = diagnostics.report({"mclmc": post}, grouped_data(50, seed=1), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "level[7]" in page and "Prior and posterior of spread" in page
    assert any("times the length" in line or "hardly overlap" in line for line in report.verdict)
