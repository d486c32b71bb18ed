import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.diagnostics import report
from pyrobnn.diagnostics.scores.evaluation import Scores, score
from pyrobnn.diagnostics.scores.selective import Errors
from pyrobnn.diagnostics.slices import input_slices, rank_slices, worst_slices
from pyrobnn.posterior import DrawsPosterior
from tests.diagnostics import linear
from tests.diagnostics.pages import Page

TRAIN = linear.regression_rows(30, 0)
TRUTH = linear.regression_posterior(
    TRAIN, torch.tensor([[[1.5, -1.0, 0.3]]]).double(), method="map"
)


def test_risk_is_the_error_on_the_surest_rows_and_ties_share_theirs():
    actual, expected = np.array([[9.0], [1.0], [0.0], [8.0]]), np.array([[5.0], [1], [2], [2]])
    risk, stated = Errors(actual, actual, expected, True, np.ones(4, bool)).risks()
    np.testing.assert_allclose(risk**2, [1, 5 / 2, 9 / 3, 18 / 4])
    np.testing.assert_allclose(stated**2, [1, 3 / 2, 5 / 3, 10 / 4])


def test_a_calibrated_classifier_meets_the_risk_it_expects():
    x, y = linear.classification_rows(4000, 1)
    post = linear.classification_posterior((x, y), shape=(1, 50))
    risk, stated = score(post.predict(x), y).errors.risks()
    assert risk[-1] == pytest.approx(1 - pb.diagnostics.evaluate(post, (x, y))["accuracy"])
    np.testing.assert_allclose(risk[1000:], stated[1000:], atol=0.025)
    assert risk[1000] < risk[-1] / 3


@pytest.mark.parametrize("kind", ["regression", "classification", "pixels that err together"])
def test_a_calibrated_model_is_rarely_accused(kind):
    rng, rows, width = np.random.default_rng(0), 200, 8 if "pixels" in kind else 1
    labelled = linear.classification_rows(5, 0)
    post = TRUTH if kind == "regression" else linear.classification_posterior(labelled)
    slices = [("x", str(index), rng.random(rows) < 0.25) for index in range(40)]
    expected, flagged, smallest = rng.uniform(0.2, 0.4, (rows, 1)).repeat(width, 1), 0, []
    for _ in range(60):
        uniform = rng.random((rows, 1)).repeat(width, 1)
        guess, wrong = np.zeros((rows, width), int), 1.0 * (uniform < expected)
        errors = Errors(guess, wrong, expected, False, np.ones(rows, bool))
        ranks = uniform.ravel() if kind == "regression" else None
        table = rank_slices(post, Scores({}, np.zeros(rows), {}, errors, ranks=ranks), slices)
        flagged += table["flagged"].any()
        smallest.append(table["p_value"].min())
    assert flagged <= 2
    assert np.mean(np.less(smallest, 0.2)) <= 0.25


def test_a_hidden_group_is_found_though_the_whole_is_calibrated(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=500), "site": ["<b>mine"] * 30 + ["town"] * 470})
    x["day"] = pd.date_range("2020-01-01", periods=500, freq="D")[rng.permutation(500)]
    y = pd.Series(rng.normal(size=500) * np.where(x["site"] == "town", 0.95, 4))
    preprocessing = pb.Preprocessing.learn(x, y, "regression")
    net = nn.Linear(preprocessing.num_features, 1).double()
    model = pb.BNN(net, likelihood=pb.Gaussian(1 / preprocessing.target_scale))
    zeros = {name: torch.zeros(1, 1, *own.shape).double() for name, own in net.state_dict().items()}
    post = DrawsPosterior(model, (), zeros)
    post.preprocessing = preprocessing
    data = x.assign(leak=y.abs()), y  # a column that the posterior does not read is not cut
    table = worst_slices(post, data)
    assert table[table["flagged"]]["slice"].tolist() == ["site = <b>mine"]
    assert set(table["feature"]) == {"a", "site", "day"}
    low, high = post.predict(x[:30]).interval(0.9)
    inside = (low.numpy() <= y[:30]) & (y[:30] <= high.numpy())
    assert table.loc[0, ["rows", "stated", "found"]].tolist() == pytest.approx(
        [30, 0.9, inside.mean()]
    )
    result = report({"flat": post}, data, tmp_path / "report.html")
    assert "(overconfident in a slice): On the 30 rows with site = <b>mine" in result.verdict[-1]
    assert "site = <b>mine" in Page(result.path).text


def test_rules_describe_their_rows_and_images_are_not_cut():
    x, y = linear.regression_rows(100, 1)
    x[:, 0] = 1000 + x[:, 0] / 10
    frame = pd.DataFrame(x.numpy(), columns=["u", "v"])
    slices = input_slices(TRUTH, (frame, y))
    assert len({rule for _, rule, _ in slices}) == 12
    assert sorted(picked.sum() for *_, picked in slices) == [25] * 8 + [50] * 4
    for _, rule, picked in slices[6:]:
        assert (frame.eval(rule.replace("≤", "<=")) != picked).sum() <= 2  # cuts are rounded
    assert input_slices(TRUTH, (x[:, None], y)) == []
    assert worst_slices(TRUTH, (x[:5], y[:5])).empty
