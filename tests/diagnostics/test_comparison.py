import numpy as np
import pytest
import torch
from scipy import optimize, stats

from pyrobnn.diagnostics import compare
from pyrobnn.diagnostics.chains.loo import influence, loo
from pyrobnn.diagnostics.comparison import _stack
from pyrobnn.errors import IncompatibleError, PyroBNNWarning, SettingError
from tests.diagnostics import linear

TRAIN, TEST = linear.regression_rows(40, 0), linear.regression_rows(60, 1)


@pytest.fixture(scope="module")
def posts():
    return {
        "narrow": linear.point_posterior(TRAIN, noise=0.2, seconds=1.5, gradient_steps=30),
        "exact": linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 4, 250)),
        "wide": linear.regression_posterior(TRAIN, noise=1.0, method="vi"),
    }


@pytest.fixture(scope="module")
def table(posts):
    return compare(posts, TEST, train=TRAIN)


def test_the_ranking_pairs_rows(posts, table):
    assert list(table.index) == ["exact", "wide", "narrow"]
    scores = {name: post.predict(TEST[0]).log_prob(TEST[1]).numpy() for name, post in posts.items()}
    for name in ("wide", "narrow"):
        gaps, row = scores["exact"] - scores[name], table.loc[name]
        assert row.nll == pytest.approx(-scores[name].mean())
        assert (row.nll_diff, row.nll_diff_se) == pytest.approx((gaps.mean(), stats.sem(gaps)))
        assert (row.elpd, row.elpd_diff) == pytest.approx((scores[name].sum(), gaps.sum()))
        assert row.dse == pytest.approx(60 * stats.sem(gaps), rel=0.01)
    assert table.loc["narrow", ["seconds", "gradient_steps"]].tolist() == [1.5, 30]


def test_only_chains_get_rhat_and_ess(table):
    assert table.rhat.notna().tolist() == table.ess.notna().tolist() == [True, False, False]


def test_loo_matches_refitting_without_each_row(table):
    x, y = TRAIN
    exact = 0.0
    for row in range(len(y)):
        kept = torch.arange(len(y)) != row
        mean, covariance = linear.conjugate(x[kept], y[kept])
        design = torch.cat([x[row], torch.ones(1)])
        scale = (design @ covariance @ design + linear.NOISE**2).sqrt()
        exact += stats.norm.logpdf(y[row], design @ mean, scale)
    row = table.loc["exact"]
    assert row.loo_elpd == pytest.approx(exact, abs=0.3)
    assert 1.5 < row.p_loo < 4.5
    assert (row.pareto_k_bad, row.loo_rows, row.loo_doubtful) == (0, 40, False)


def test_loo_is_doubtful_for_approximations_and_absent_for_points(table):
    assert table.loc["wide", "pareto_k_bad"] == 0
    assert table.loc["wide", "loo_doubtful"]
    assert np.isnan(table.loc["narrow", "loo_elpd"])


def test_loo_is_doubtful_when_tempered_or_given_other_rows(posts):
    draws = linear.exact_draws(TRAIN, 4, 250)
    cold = linear.regression_posterior(TRAIN, draws, settings={"temperature": 0.1})
    assert compare({"cold": cold}, TEST, train=TRAIN).loo_doubtful.all()
    other = TRAIN[0], TRAIN[1] + 1e-3
    assert compare({"exact": posts["exact"]}, TEST, train=other).loo_doubtful.all()


def test_without_training_rows_nothing_is_called_loo(posts):
    table = compare({name: posts[name] for name in ("narrow", "wide")}, TEST)
    assert not [column for column in table if "loo" in column or "pareto" in column]
    assert table.weight.sum() == pytest.approx(1)
    assert table.held_out_k_max.notna().tolist() == [True, False]


def test_training_rows_given_as_data_are_noticed(posts, table):
    shuffled = tuple(part.flip(0) for part in TRAIN)
    with pytest.warns(PyroBNNWarning, match="not held out"):
        found = compare({"wide": posts["wide"]}, shuffled)
    assert found.loo_elpd.item() == pytest.approx(table.loc["wide", "loo_elpd"])


def test_stacking_finds_the_best_mixture_despite_a_row_that_underflows():
    y = np.random.default_rng(0).standard_t(3, 300)
    scores = {"a": stats.norm.logpdf(y, 0, 0.8), "b": stats.norm.logpdf(y, 0, 3)}
    best = optimize.minimize_scalar(
        lambda w: -np.logaddexp(np.log(w) + scores["a"], np.log1p(-w) + scores["b"]).sum(),
        bounds=(0, 1),
    )
    with_outlier = {name: np.append(values, -5000) for name, values in scores.items()}
    table = _stack(with_outlier)
    assert table.weight["a"] == pytest.approx(best.x, abs=1e-4)
    gaps = scores["b"] - scores["a"]
    assert table.elpd_diff.max() == pytest.approx(abs(gaps.sum()))
    assert table.dse.max() == pytest.approx(301**0.5 * np.append(gaps, 0).std())


def test_pareto_k_looks_at_the_right_tail():
    heavy = 0.9 * np.random.default_rng(0).exponential(size=(1, 4000, 1))  # log of Pareto(k=0.9)
    assert influence(heavy).largest == pytest.approx(0.9, abs=0.2)
    assert loo(-heavy).pareto_k.num_bad == 1
    assert loo(heavy).pareto_k.num_bad == 0


def test_saturated_rows_are_exact_and_other_ties_are_bad():
    values = np.random.default_rng(0).normal(-1, 0.1, (2, 100, 4))
    values[..., 0], values[..., 1] = 0.0, -2.0
    values[..., 2] = np.where(values[..., 2] > -1, -1.0, -1e4)
    found = loo(values)
    assert found.log_score[:2] == pytest.approx([0, -2], abs=1e-8)
    assert np.isnan(found.pareto_k.values[0])
    assert (found.pareto_k.values > found.pareto_k.limit).tolist() == [False, True, True, False]


def test_too_few_draws_get_no_loo():
    assert loo(np.random.default_rng(0).normal(size=(1, 25, 3))) is None


def test_bad_arguments_are_named(posts):
    classifier = linear.classification_posterior(linear.classification_rows(10, 0))
    with pytest.raises(IncompatibleError, match="one task"):
        compare({**posts, "classifier": classifier}, TEST)
    for bad, message in ({}, "at least one"), (posts["wide"], "a dict"), ({"a": 1}, r"posts\['a'"):
        with pytest.raises(SettingError, match=message):
            compare(bad, TEST)
