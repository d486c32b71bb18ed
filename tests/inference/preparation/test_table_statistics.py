"""Fits to tables with gaps, groups, dates, copies, wild cells and skewed targets."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyrobnn as pb
from pyrobnn.data.tables import cells
from pyrobnn.data.tables.outliers import stray_times
from pyrobnn.diagnostics import evaluate
from pyrobnn.inference.training import map as map_module
from pyrobnn.sklearn import BNNClassifier, BNNRegressor
from tests.problems import QUICK, summary

LAPLACE = pb.Laplace(training=pb.MAP(epochs=300, lr=0.1))


def fit(x, y, **settings):
    return BNNRegressor(**{"hidden": (), "method": LAPLACE} | settings).fit(x, y).posterior_


def plane(rows, seed, correlation=0.0):
    a, other, noise = np.random.default_rng(seed).normal(size=(3, rows))
    b = correlation * a + np.sqrt(1 - correlation**2) * other
    return pd.DataFrame({"a": a, "b": b}), pd.Series(3 * a + b + 0.1 * noise)


@pytest.mark.parametrize("correlation", [0.0, 0.95])
def test_a_gap_is_averaged_over_given_the_other_columns(correlation):
    post, (x, y) = fit(*plane(400, 0, correlation)), plane(600, 1, correlation)
    scores = evaluate(post, (x.assign(a=np.nan), y))
    exact = stats.norm(3 * correlation * x["b"] + x["b"], np.sqrt(9 - 9 * correlation**2 + 0.01))
    assert 0.85 < scores["coverage"] < 0.95
    assert scores["nll"] < 0.08 - exact.logpdf(y).mean()


def test_gaps_in_training_leave_the_complete_rows_intervals_alone():
    x, y = plane(400, 0)
    post = fit(x.mask(np.random.default_rng(2).random(x.shape) < 0.25), y)
    x, y = plane(600, 1)
    assert evaluate(post, (x, y))["width"] == pytest.approx(0.2 * 1.645, rel=0.15)
    assert 0.85 < evaluate(post, (x.assign(b=np.nan), y))["coverage"] < 0.95


def test_a_gap_that_means_something_keeps_its_meaning():
    (x, y), empty = plane(400, 0), np.arange(400) % 4 == 0
    post = fit(x.assign(b=x["b"].mask(empty)), y + 5 * empty)
    mean = post.predict(pd.DataFrame({"a": [0.0, 0.0], "b": [0.0, np.nan]})).mean
    assert mean.tolist() == pytest.approx([0, 5], abs=0.35)


def test_a_classifier_averages_its_probabilities_over_a_gap():
    x, y = plane(400, 0)
    model = BNNClassifier(hidden=(), method=LAPLACE).fit(x, y > 0)
    new = pd.DataFrame({"a": np.nan, "b": [-2.0, 0.5, 2.0]})
    np.testing.assert_allclose(
        model.predict_proba(new)[:, 1], stats.norm.cdf(new["b"] / 3), atol=0.06
    )


def test_a_new_category_has_the_spread_of_the_known_ones():
    rng, effects = np.random.default_rng(0), np.array([-3.0, -1.0, 0.0, 4.0])
    code = rng.choice(4, 300, p=[0.7, 0.1, 0.1, 0.1])
    post = fit(pd.DataFrame({"town": code.astype(str)}), effects[code] + 0.1 * rng.normal(size=300))
    prediction = post.predict(pd.DataFrame({"town": ["1", "elsewhere"]}))
    assert prediction.mean.tolist() == pytest.approx([-1, 0], abs=0.1)
    spread = effects.std(ddof=1) * np.sqrt(1 + 1 / 4)
    assert prediction.std.tolist() == pytest.approx([0.1, spread], rel=0.1)


def subjects(numbers, each, seed):
    subject, (effect, age) = (
        np.repeat(numbers, each),
        np.random.default_rng(9).normal(size=(2, 300)),
    )
    a, noise = np.random.default_rng(seed).normal(size=(2, len(subject)))
    x = pd.DataFrame({"subject": subject, "age": age[subject], "a": a})
    return x, a + age[subject] / 2 + effect[subject] + 0.3 * noise


@pytest.mark.parametrize("method", [LAPLACE, pb.MAP()], ids=["laplace", "map"])
def test_known_and_new_subjects_are_both_covered(method):
    post = fit(*subjects(range(40), 8, 0), method=method)
    known, new = (
        evaluate(post, subjects(range(40), 8, 1)),
        evaluate(post, subjects(range(40, 300), 2, 2)),
    )
    assert 0.84 < known["coverage"] < 0.96 and 0.84 < new["coverage"] < 0.96
    assert new["width"] > 2.5 * known["width"]


def series(level):
    a, noise = np.random.default_rng(0).normal(size=(2, len(level)))
    x = pd.DataFrame({"day": pd.date_range("2021", periods=len(level)), "a": a})
    return x, level + a + 0.5 * noise


TIME = np.arange(500) / 400
LEVELS = {
    "flat": 0 * TIME,
    "line": 10 * TIME,
    "curve": 10 * TIME**2,
    "growth": np.exp(3 * TIME) - 5,
    "walk": 0.3 * np.random.default_rng(1).normal(size=500).cumsum(),
}


@pytest.mark.parametrize("name", LEVELS)
def test_later_dates_are_covered_by_intervals_that_widen(name):
    x, y = series(LEVELS[name])
    post = fit(x[:400], y[:400], hidden=(8,))
    scores, std = evaluate(post, (x[400:], y[400:])), post.predict(x[400:].assign(a=0.0)).std
    assert scores["coverage"] > 0.85
    assert std[0] < std[49] < std[98]  # one day of the week
    assert (
        scores["width"]
        < {"flat": 2.0, "line": 2.6, "curve": 5.0, "growth": 12.0, "walk": 9.0}[name]
    )


def test_a_named_counter_is_time_for_classes_and_counts_too():
    rng = np.random.default_rng(0)
    x, level = pd.DataFrame({"No": range(600)}), 0.12 * rng.normal(size=600).cumsum()
    settings = {"hidden": (4,), "method": LAPLACE, "time": "No"}
    later = pd.DataFrame({"No": [599, 650, 1200]})
    classes = BNNClassifier(**settings).fit(x, level + rng.logistic(size=600) > 0).posterior_
    doubt = classes.predict(later).mutual_information
    assert doubt[0] < doubt[1] < doubt[2] and doubt[2] > 0.1
    counts = fit(x, rng.poisson(np.exp(3 + level / 2)), likelihood=pb.Poisson(), **settings)
    low, high = counts.predict(later).interval()
    assert (high + 1).div(low + 1).diff().min() > 0.3


def test_one_wild_cell_is_pointed_out_and_its_column_still_counts():
    x, y = plane(200, 0)
    x.loc[7, "a"], y[9] = 1e6, -1e7
    with pytest.warns(pb.PyroBNNWarning, match="has a wild value in row"):
        post = fit(x, y)
    assert "'a' has a wild value in row 7" in post.record.warnings[0]
    assert "'y' has a wild value in row 9" in post.record.warnings[1]
    scores = evaluate(post, plane(300, 1))
    assert scores["rmse"] < 0.12 and scores["width"] < 0.4
    with pytest.warns(pb.PyroBNNWarning, match="'b' has a wild value in row 0"):
        assert post.predict(pd.DataFrame({"a": [0.0], "b": [1e5]})).mean.abs() < 0.5


@pytest.mark.parametrize(("code", "level"), [(-999, 0), (-999, 1e4), (99, 0), (-1e30, 0)])
def test_a_code_for_unknown_is_a_gap_however_common(code, level):
    (x, y), (new, later) = plane(200, 0), plane(300, 1)
    x["a"], new["a"] = (own["a"] * (1 + level / 10) + level for own in (x, new))
    x.loc[:59, "a"] = code
    with pytest.warns(pb.PyroBNNWarning, match="'a' has a wild value in row 0 and 59 more"):
        post = fit(x, y)
    scores = evaluate(post, (new, later))
    assert scores["rmse"] < 0.13 and scores["width"] < 0.45


def test_a_limit_that_the_target_often_reaches_is_no_code():
    x, y = plane(200, 0)
    post = fit(x, y.where(x["a"] < 1, 3600.0))
    assert not post.record.warnings and post.predict(x).mean.max() > 1000


def test_a_wild_cell_is_not_recorded_under_a_persons_name():
    x, y = plane(40, 0)
    x.loc[7, "a"] = 1e6
    with pytest.warns(pb.PyroBNNWarning, match=r"row 7 \(counting from 0\)"):
        fit(x.rename(index="person {}".format), y.to_numpy())


def test_a_long_tail_is_not_wild_and_does_not_crush_the_rest():
    values = np.exp(3 * np.random.default_rng(0).normal(size=(500, 20)))
    learned = pb.Preprocessing.learn(values, np.arange(500), "regression")
    features, wild = learned.features(values)
    assert not wild.any() and stats.iqr(features, axis=0).min() > 0.3


def test_each_row_three_times_gives_the_same_posterior():
    (x, y), new = plane(60, 0), plane(20, 1)[0]
    once, thrice = fit(x, y), fit(pd.concat([x] * 3), pd.concat([y] * 3))
    torch.testing.assert_close(summary(thrice.predict(new)), summary(once.predict(new)))
    assert "120 rows are copies of others, and count once." in thrice.record.notes


@pytest.fixture
def splits(monkeypatch):
    made, hold_out = [], map_module.hold_out

    def spy(*arguments):
        parts = hold_out(*arguments)
        made.extend(part.tensors()[0][:, 0] for part in parts)
        return parts

    monkeypatch.setattr(map_module, "hold_out", spy)
    return made


def test_a_fits_own_split_keeps_copies_of_plain_tensors_together(splits):
    x = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)).repeat(3, 1)
    model = pb.BNN(pb.MLP(2, 2, hidden=(8,)), likelihood=pb.Categorical())
    pb.fit(model, (x, (x[:, 0] > 0).long()), pb.MAP(epochs=1, logit_scale="tune"))
    assert len(splits[1]) == 18 and not torch.isin(splits[1], splits[0]).any()


def test_a_fits_own_split_holds_out_the_latest_rows(splits):
    x, y = series(np.zeros(100))
    order = np.random.default_rng(0).permutation(100)
    method = pb.MAP(epochs=1, logit_scale="tune")
    BNNClassifier(hidden=(), method=method).fit(x.iloc[order], y[order] > 0)
    assert len(splits[1]) == 15 and splits[0].max() < splits[1].min()


def prices(rows, seed):
    x, _ = plane(rows, seed)
    level = 10 + 0.8 * x["a"] + 0.4 * x["b"]
    return x, np.exp(level + 0.3 * np.random.default_rng(seed + 9).normal(size=rows))


def test_a_skewed_target_is_positive_and_level_with_a_log_linear_fit():
    (x, y), (new, target) = prices(400, 0), prices(600, 1)
    post = fit(x, y)
    design, later = (np.column_stack([own, np.ones(len(own))]) for own in (x, new))
    weights, (squares,), *_ = np.linalg.lstsq(design, np.log(y))
    peer = stats.lognorm(np.sqrt(squares / 397), scale=np.exp(later @ weights))
    assert evaluate(post, (new, target))["nll"] < 0.01 - peer.logpdf(target).mean()
    prediction = post.predict(new)
    assert prediction.interval(0.99)[0].min() > 0
    assert np.median(np.abs(prediction.mean.numpy() / peer.mean() - 1)) < 0.02
    torch.testing.assert_close(post.joint(new[:5])[0][:, 0], prediction.quantile(0.5)[:5])


def test_zeros_get_a_probability_and_no_bound_is_negative():
    x, y = plane(1000, 0)
    y = (y + 1.5 * np.random.default_rng(5).normal(size=1000) - 1).clip(lower=0)
    prediction, later = fit(x[:400], y[:400]).predict(x[400:]), y[400:].to_numpy()
    assert prediction.interval(0.99)[0].min() == 0
    assert prediction.mean.mean().item() == pytest.approx(later.mean(), rel=0.12)
    assert prediction.cdf(0 * later).mean().item() == pytest.approx(np.mean(later == 0), abs=0.05)


def test_a_dozen_prices_get_no_negative_bound():
    post, (x, _) = fit(*prices(12, 0)), prices(200, 1)
    assert post.predict(x).interval(0.99)[0].min() >= 0


def test_one_negative_price_leaves_the_scores_as_they_were():
    post, (x, y) = fit(*prices(100, 0)), prices(200, 1)
    before = evaluate(post, (x, y))["nll"]
    stray = np.where(np.arange(200) == 3, -100.0, y)
    assert evaluate(post, (x, stray))["nll"] == pytest.approx(before, abs=0.1)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%Y%m%d"])
def test_dates_in_text_are_dates(spelling):
    x, y = plane(100, 0)
    x, y = x.assign(on=pd.date_range("2021-01-01", periods=100)), y + np.arange(100) / 10
    text = x.assign(on=x["on"].dt.strftime(spelling))
    if spelling == "%Y%m%d":
        text["on"] = text["on"].astype(float)
    x.loc[95, "on"], text.loc[95, "on"] = pd.NaT, None
    # No day of these is past the twelfth, so only the training rows show which number it is.
    wanted, got = (fit(own[:90], y[:90]).predict(own[90:]) for own in (x, text))
    torch.testing.assert_close((got.mean, got.std), (wanted.mean, wanted.std))


def test_dates_in_text_that_have_two_readings_are_refused():
    x = pd.DataFrame({"on": [f"01/{month:02}/2020" for month in range(1, 13)]})
    with pytest.raises(pb.DataError, match="'on' has dates such as '01/01/2020'"):
        fit(x, np.arange(12))


def test_a_second_numbered_id_is_a_label_too():
    rng = np.random.default_rng(0)
    users, items = rng.integers(12, size=300), rng.integers(10, size=300)
    effects = rng.normal(size=(2, 12))
    x = pd.DataFrame({"user_id": users, "item_id": items})
    y = effects[0, users] + effects[1, items] + 0.1 * rng.normal(size=300)
    post = fit(x, y)
    assert post.predict(x).std.max() < 0.15
    assert post.predict(x.assign(item_id=500)).std.min() > effects[1, :10].std()


def test_a_target_that_merely_stays_above_zero_may_go_below():
    x, y = plane(200, 0)
    post = fit(x, y - y.min() + 0.5)
    assert post.predict(pd.DataFrame({"a": [-5.0], "b": [-2.0]})).mean < 0


def test_a_given_noise_scale_stays_in_the_targets_units():
    x, y = prices(100, 0)
    noise = fit(x, y, likelihood=pb.Gaussian(5000.0)).predict(x).aleatoric_std
    torch.testing.assert_close(noise, torch.full_like(noise, 5000))


def test_negative_targets_turn_off_a_warp_that_was_learned_on_other_rows():
    x, y = prices(100, 0)
    columns = pb.Preprocessing.learn(x, y, "regression")
    model = pb.BNN(pb.MLP(2, 1, hidden=()), likelihood=pb.Gaussian())
    post = pb.fit(model, (x, -y), LAPLACE, preprocessing=columns)
    assert columns.warp and post.predict(x).mean.mean().item() == pytest.approx(-y.mean(), rel=0.1)


def mixed_table():
    x, y = series(np.arange(70) / 70)
    x["kind"] = np.random.default_rng(0).choice(["u", "v"], 70)
    x.loc[[4, 55, 62], "a"], x.loc[[9, 55], "kind"], x.loc[[57, 66], "kind"] = np.nan, None, "new"
    return x[:54], np.exp(y[:54]), x[50:].sample(frac=1, random_state=0).set_axis(range(20))


@pytest.mark.filterwarnings("ignore:A chain hardly moved")
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("name", ["laplace", "sghmc", "vi", "ensemble"])
def test_a_row_is_predicted_alike_alone_among_others_and_from_a_file(name, task, tmp_path):
    x, y, new = mixed_table()
    kind, y = (BNNRegressor, y) if task == "regression" else (BNNClassifier, y > 1)
    post = kind(hidden=(3,), method=QUICK[name]).fit(x, y).posterior_
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors")

    def results(post, rows):
        prediction, draws = post.predict(rows), post.predictive_draws(rows, num_samples=4)
        own = prediction.quantile(0.2) if task == "regression" else prediction.probs[:, 0]
        return torch.stack([own, draws.outputs[0, 0].reshape(len(rows), -1)[:, 0]], 1)

    together = results(post, new)
    assert torch.equal(results(loaded, new), together)
    for rows in (new["a"].isna(), new["kind"] == "new", new["day"] <= x["day"].max()):
        torch.testing.assert_close(results(post, new[rows]), together[new.index[rows].tolist()])


def test_each_draws_noise_takes_in_the_gap():
    post, (x, y) = fit(*plane(400, 0)), plane(200, 1)
    x = x.assign(a=x["a"].mask(x.index % 2 == 0))
    scores = post.predictive_draws(x, num_samples=50).log_prob(y)[0].logsumexp(0) - np.log(50)
    assert scores.mean().item() == pytest.approx(
        post.predict(x).log_prob(y).mean().item(), abs=0.05
    )


def test_what_is_kept_of_a_table_holds_none_of_its_cells():
    x, y = plane(200, 0)
    x["kind"] = np.where(x.index == 3, "rare", np.where(x.index % 2, "u", "v"))
    table = fit(x, y).preprocessing
    text = json.dumps(dataclasses.replace(table, seen="").declaration())
    assert not any(f"{value:.9f}"[:-1] in text for value in (*x["a"], *x["b"], *y))
    assert [bool(row) for row in table.copula.loadings] == [True, True, False, True, True]


def test_a_preprocessing_of_the_first_release_encodes_as_it_did():
    number = {"name": "a", "kind": "number", "shifts": [1.0], "scales": [2.0], "flags_gaps": True}
    old = {"columns": [number], "target": "y", "target_shift": 3.0, "fill_gaps": True}
    table = pb.Preprocessing.from_declaration(old)
    assert table.inputs([[2e6 + 1], [None]]).tolist() == [[1e6, 0], [0, 1]]
    assert table.targets([-1.0, 5.0]).tolist() == [-4, 2]


def daily(rows=400):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.normal(size=rows), "date": pd.date_range("2022", periods=rows)})
    return x, 2 * x["a"] + 0.05 * np.arange(rows) + random.normal(0, 0.5, rows)


@pytest.mark.parametrize("slip", ["2023-02-01", "2024-02-01", "2021-02-01"])
def test_a_mistyped_year_is_not_where_forecasts_start(slip):
    x, y = daily()
    x.loc[31, "date"] = pd.Timestamp(slip)
    with pytest.warns(pb.PyroBNNWarning, match="'date' has a wild value in row 31"):
        post = fit(x[:300], y[:300])
    scores = evaluate(post, (x[300:], y[300:]))
    assert scores["coverage"] > 0.85 and scores["rmse"] < 1


def test_a_thin_start_and_weekends_are_no_stray_times():
    growing = np.log(np.random.default_rng(0).random(2000))
    working = pd.bdate_range("2022", periods=51).to_julian_date().to_numpy()
    assert not stray_times(growing).any() and not stray_times(working).any()


@pytest.mark.parametrize("name", ["expires", "renewal"])
def test_the_time_is_the_date_that_orders_the_rows(name):
    x, y = daily()
    x[name] = x["date"].sample(frac=1, random_state=0).to_numpy() + pd.Timedelta(days=900)
    assert pb.Preprocessing.learn(x, y, "regression").time == "date"
    assert pb.Preprocessing.learn(x[::-1], y[::-1], "regression").time == "date"


def test_the_last_day_of_the_calendar_is_a_wild_cell():
    x, y = daily()
    x["date"] = x["date"].dt.as_unit("s")
    x.loc[3, "date"] = pd.Timestamp("9999-12-31")
    table = pb.Preprocessing.learn(x, y, "regression")
    assert np.isnan(table.features(x)[0][:, 1]).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["True", "False"], [1, 0]),
        (["True", "False"], ["yes", "no"]),
        (["Y", "N"], [True, False]),
        (["01234", "00501", "A1"], [1234, 501.0, "a1"]),
    ],
)
def test_a_category_in_another_spelling_is_the_same(trained, given):
    x = pd.DataFrame({"c": trained * 12})
    table = pb.Preprocessing.learn(x, np.arange(len(x)), "regression")
    assert table.inputs(pd.DataFrame({"c": given})).equal(table.inputs(x[: len(given)]))


def test_numerals_that_training_kept_apart_are_not_guessed_at():
    x = pd.DataFrame({"c": ["01", "001", "y"] * 12})
    table = pb.Preprocessing.learn(x, np.arange(len(x)), "regression")
    assert np.isnan(table.features(pd.DataFrame({"c": ["1", "yes"]}))[0]).all()


def test_times_without_the_zone_that_training_had_are_refused():
    x = pd.DataFrame({"t": pd.date_range("2023-03-15", periods=99, freq="h", tz="Europe/Berlin")})
    table = pb.Preprocessing.learn(x, np.arange(99), "regression")
    for same in (x["t"].dt.tz_convert("UTC"), x["t"].astype(str)):
        assert table.inputs(x.assign(t=same)).allclose(table.inputs(x))
    with pytest.raises(pb.DataError, match="'t' have no time zone"):
        table.inputs(x.assign(t=x["t"].dt.tz_localize(None)))


def test_a_file_without_the_zone_that_training_had_is_refused():
    _, form = cells.dates(pd.Series(["2024-01-31 09:00+01:00"], dtype="string[pyarrow]"), None, {})
    with pytest.raises(pb.DataError, match="no time zone"):
        cells.dates(pd.Series(["2024-01-31 09:00"], dtype="string[pyarrow]"), None, form)


def test_a_duration_is_a_number():
    hours = np.random.default_rng(0).uniform(0, 50, 60)
    x = pd.DataFrame({"wait": pd.to_timedelta(hours, "h")})
    table = pb.Preprocessing.learn(x, hours, "regression")
    for given in (x, x.astype(str)):
        assert np.allclose(table.inputs(given)[:, 0], (hours - hours.mean()) / hours.std())
    with pytest.raises(pb.DataError, match="must hold durations"):
        table.inputs(pd.DataFrame({"wait": [3.0]}))
