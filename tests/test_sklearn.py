import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from torch import nn

import pyrobnn as pb
from pyrobnn.sklearn import BNNClassifier, BNNRegressor
from tests.problems import QUICK

CHEAP = {"hidden": (4,), "method": pb.MAP(epochs=12, lr=0.2)}


def table(rows=60):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"size": rng.normal(500, 80, rows), "town": rng.choice(["a", "b"], rows)})
    y = 2 * x["size"] + 300 * (x["town"] == "b") + rng.normal(0, 20, rows)
    return x, y.rename("price")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
def test_scikit_learns_checks_pass(kind):
    results = check_estimator(kind(**CHEAP), on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 40
    check_dataframe_column_names_consistency(kind.__name__, kind(**CHEAP))


def test_a_linear_model_gives_the_conjugate_mean_and_std():
    x, y = table()
    model = BNNRegressor(
        hidden=(), prior=pb.Isotropic(1.0), likelihood=pb.Gaussian(20.0), method=pb.Laplace()
    ).fit(x, y)
    size, town = x["size"].to_numpy(), (x["town"] == "b").to_numpy() - (x["town"] == "b").mean()
    design = np.column_stack([(size - size.mean()) / size.std(), -town, town, np.ones(len(x))])
    covariance = np.linalg.inv(design.T @ design / 20**2 + np.eye(4) / y.var(ddof=0))
    expected = y.mean() + design @ covariance @ design.T @ (y - y.mean()).to_numpy() / 20**2
    mean, std = model.predict(x, return_std=True)
    np.testing.assert_allclose(mean, expected, atol=0.5)
    np.testing.assert_allclose(std**2, 20**2 + ((design @ covariance) * design).sum(1), rtol=1e-6)
    np.testing.assert_allclose(model.predict_interval(x, 0.95)[1], mean + 1.959964 * std)


def test_gaps_text_and_a_pipeline_in_a_grid_search():
    x, y = table()
    x.loc[[3, 40], "size"], x.loc[[5, 50], "town"] = np.nan, np.nan
    assert BNNRegressor(**CHEAP).fit(x, y).score(x, y) > 0.7
    pipeline = make_pipeline(SimpleImputer(strategy="most_frequent"), BNNRegressor(**CHEAP))
    grid = {"bnnregressor__method": [pb.MAP(epochs=1, lr=1e-6), pb.MAP(epochs=30, lr=0.1)]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.5


def test_probabilities_follow_classes_where_the_posterior_sorts_otherwise():
    x, _ = table()
    y = np.where(x["town"] == "a", " z", "y")  # the posterior strips the space
    model = BNNClassifier(likelihood=pb.Bernoulli(), **CHEAP).fit(x, y)
    assert model.posterior_.preprocessing.classes == ("y", "z")
    assert model.classes_.tolist() == [" z", "y"]
    assert (model.predict(x) == y).all()
    assert ((model.predict_proba(x)[:, 0] > 0.5) == (y == " z")).all()


@pytest.mark.parametrize("name", ["laplace", "diffusion", "sghmc", "vi", "ensemble"])
def test_every_form_of_posterior_survives_pickle(name):
    x, y = table(20)
    model = BNNRegressor(hidden=(3,), method=QUICK[name]).fit(x, y)
    before = model.predict(x, return_std=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x, True), before)


@pytest.mark.parametrize("likelihood", [pb.Heteroscedastic(), pb.StudentT(), pb.Poisson()], ids=str)
def test_other_likelihoods_get_the_outputs_and_units_they_need(likelihood):
    x, y = table()
    y = (y / 100).round()
    model = BNNRegressor(hidden=(), likelihood=likelihood, method=pb.MAP(epochs=80, lr=0.2))
    assert model.fit(x, y).score(x, y) > 0.7


def test_with_no_method_fit_chooses_one_within_the_budget():
    x, y = table(30)
    model = BNNRegressor(hidden=(3,), time_budget=0.2).fit(x, y)
    assert "No method was given" in model.posterior_.record.notes[0]
    with pytest.raises(pb.SettingError, match="time_budget"):
        model.set_params(time_budget=-1).fit(x, y)


def test_own_network_seed_and_dtype():
    x, y = table(20)
    x, state = x[["size"]].astype("float32"), torch.get_rng_state()
    model = BNNRegressor(net=nn.Linear, method=pb.MAP(epochs=2)).fit(x, y)
    assert torch.equal(state, torch.get_rng_state())
    assert model.posterior_.weights(1)[0]["weight"].dtype == torch.float32
    assert (clone(model).fit(x, y).predict(x) == model.predict(x)).all()
    assert (clone(model).set_params(random_state=1).fit(x, y).predict(x) != model.predict(x)).any()


def test_bad_input_is_named_and_leaves_no_stale_fit():
    x, y = table()
    model = BNNRegressor(**CHEAP).fit(x, y)
    with pytest.raises(pb.DataError, match="'price' has no value in row 7"):
        model.fit(x, y.where(y.index != 7))
    with pytest.raises(NotFittedError):
        model.predict(x)
    with pytest.raises(pb.DataError, match="no value in row 7"):
        BNNClassifier().fit(x, x["town"].where(y.index != 7))
    with pytest.raises(pb.DataError, match="differ only in spacing"):
        BNNClassifier().fit(x, ["a", "a ", "b"] * 20)
    with pytest.raises(pb.IncompatibleError, match="likelihood for classification"):
        BNNClassifier(likelihood=pb.Gaussian()).fit(x, x["town"])
    with pytest.raises(pb.SettingError, match="net must be a function"):
        BNNRegressor(net=nn.Linear(3, 1)).fit(x, y)


def test_a_column_that_is_left_out_is_announced():
    x, y = table()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        BNNRegressor(**CHEAP).fit(x.assign(constant=1), y)
    with pytest.warns(pb.PyroBNNWarning, match="'size' is ignored"):
        BNNRegressor(**CHEAP).fit(x.assign(size=x["size"].astype(str)), y)


def test_an_index_pairs_the_rows_and_a_mask_is_a_gap():
    x, y = table()
    x, y = x.set_axis(x.index + 5), y.set_axis(y.index + 5)
    model = BNNRegressor(**CHEAP).fit(x, y)
    np.testing.assert_array_equal(clone(model).fit(x, y[::-1]).predict(x), model.predict(x))
    sizes = np.ma.masked_array(x[["size"]], np.arange(60) == 3)
    model.fit(sizes, y.to_numpy())
    assert model.posterior_.preprocessing.columns[0].flags_gaps
