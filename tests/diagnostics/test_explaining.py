"""Effects, importances, baselines, and a table's report."""

import statistics

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

import pyrobnn as pb
from pyrobnn.sklearn import BNNClassifier, BNNRegressor

NAME = "<b>$x$</b>"


def table(rows, seed):
    random = np.random.default_rng(seed)
    x = pd.DataFrame({"a": 3 * random.normal(size=rows), NAME: random.normal(size=rows)})
    x["idle"], x["kind"] = random.normal(size=rows), random.choice(["p", "q"], rows)
    x["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows * seed + np.arange(rows), "h")
    y = 0.5 * x["a"] - x[NAME] + (x["kind"] == "p") + random.normal(size=rows)
    return x, y.rename("price")


TRAIN, TEST = table(600, 0), table(400, 2)
LINEAR = {"hidden": (), "method": pb.Laplace(training=pb.MAP(epochs=300))}


@pytest.fixture(scope="module")
def post():
    return BNNRegressor(**LINEAR).fit(*TRAIN).posterior_


def test_a_lines_effect_has_the_slope_and_the_error_of_least_squares(post):
    found = pb.diagnostics.effects(post, TRAIN, columns=["a", "kind"]).set_index("column")
    line = found.loc["a"].astype(float)
    peer = LinearRegression().fit(pd.get_dummies(TRAIN[0].drop(columns="day")), TRAIN[1])
    assert np.diff(line["effect"]) / np.diff(line["value"]) == pytest.approx(
        peer.coef_[0], abs=0.01
    )
    last, z = line.iloc[-1], statistics.NormalDist().inv_cdf(0.95)
    error = (last["upper"] - last["effect"]) / z / (last["value"] - TRAIN[0]["a"].mean())
    assert error == pytest.approx(1 / (3 * 600**0.5), rel=0.3)
    kinds = found.loc["kind"].set_index("value")["effect"]
    assert kinds["p"] - kinds["q"] == pytest.approx(peer.coef_[-2] - peer.coef_[-1], abs=0.05)


def test_importance_is_twice_the_variance_that_a_column_explains(post):
    found = pb.diagnostics.feature_importance(post, TEST)["importance"] * TEST[1].var()
    assert found[["a", NAME, "kind"]].tolist() == pytest.approx([4.5, 2, 0.5], rel=0.25)
    assert abs(found["idle"]) < 0.05 and found.index[0] == "a"


def test_a_matrix_has_effects_too():
    x, y = TRAIN[0][["a", "idle"]].to_numpy(), TRAIN[1].to_numpy()
    model = pb.BNN(pb.MLP(2, 1, hidden=()), likelihood=pb.Gaussian())
    fitted = pb.fit(model, (x, y), LINEAR["method"], progress=False)
    ax = pb.diagnostics.plot_effects(fitted, (x, y), ax=Figure().subplots())
    assert ax.get_xlabel() == "x[0]" and np.polyfit(*ax.lines[0].get_data(), 1)[0] > 0.45
    with pytest.raises(pb.IncompatibleError, match="no time column"):
        pb.diagnostics.plot_residuals(fitted, (x, y), "time", ax=ax)


def test_the_report_opens_with_the_data_and_folds_the_methods(post, tmp_path):
    report = pb.diagnostics.report({"line": post}, TEST, tmp_path / "r.html", train=TRAIN)
    first, second, third, fourth = report.verdict[:4]
    assert f"(RMSE) of {report.table['rmse'].iloc[0]:.2f} on 400 held-out rows, against 2." in first
    assert f"hold {report.table['coverage'].iloc[0]:.1%}" in second
    assert "beats a constant" in third and "'a', then" in fourth
    errors = report.baselines["rmse"]
    assert errors["linear model"] < errors["boosted trees"] < 1.4 < 2 < errors["constant"]
    page = report.path.read_text()
    assert NAME not in page and "Errors against the time" in page and ">Parameters</th>" not in page
    assert page.index("What matters</h2>") < page.index("<summary><h2>Predictive check")


def test_a_classifiers_report_shows_each_class(tmp_path):
    train, test = (
        (x, pd.cut(y, [-99, -1, 1, 99], labels=list("lmh")).astype(str)) for x, y in (TRAIN, TEST)
    )
    fitted = BNNClassifier(**LINEAR).fit(*train).posterior_
    found = pb.diagnostics.effects(fitted, test, columns=["a"])
    assert found.groupby("value")["effect"].sum().abs().max() < 1e-6
    assert found[found["class"] == "h"]["effect"].is_monotonic_increasing
    report = pb.diagnostics.report({"line": fitted}, test, tmp_path / "r.html", train=train)
    assert "for always naming the commonest class" in report.verdict[0]
