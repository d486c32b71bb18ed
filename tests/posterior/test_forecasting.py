"""Forecasts from a target's own past, against dense Gaussian conditioning and known processes."""

import io

import numpy as np
import pandas as pd
import pytest

import pyrobnn as pb
from pyrobnn.cli import main
from pyrobnn.data.tables.autocorrelation import Autocorrelation, Errors


def test_the_filter_is_gaussian_conditioning_on_earlier_times():
    random = np.random.default_rng(0)
    series, times = np.repeat([0, 1], 8), np.sort(random.integers(1, 7, (2, 8))).flatten() / 5
    values, doubt = random.normal(size=16), random.random(16)
    values[[0, 5, 11]] = np.nan
    model = Autocorrelation(walk=0.3, swing=0.8, duration=0.5, noise=0.2)
    means, variances, informed = model.forecast(
        Errors(series, times, values, doubt, 0 * doubt + 0.1)
    )
    kernel = 0.1 + 0.3 * np.minimum.outer(times, times) + 0.2 * np.eye(16)
    kernel += 0.8 * np.exp(-abs(np.subtract.outer(times, times)) / 0.5)
    for row in range(16):
        past = (series == series[row]) & (times < times[row]) & ~np.isnan(values)
        gains = np.linalg.solve((kernel + np.diag(doubt))[past][:, past], kernel[past, row])
        assert informed[row] == past.any()
        assert means[row] == pytest.approx(gains @ values[past])
        assert variances[row] == pytest.approx(kernel[row, row] - gains @ kernel[past, row])


def series(memory, days=900, shops=1, seed=0):
    """Sales whose errors have unit innovations, and keep `memory` of the day before's."""
    random, errors = np.random.default_rng(seed), np.zeros((days, shops))
    for day in range(1, days):
        errors[day] = memory * errors[day - 1] + random.normal(size=shops)
    dates = pd.date_range("2020-01-01", periods=days).repeat(shops)
    x = pd.DataFrame({"date": dates, "shop": np.tile([f"s{n}" for n in range(shops)], days)})
    x["price"] = random.normal(size=len(x))
    return x, (100 - 2 * x["price"] + errors.flatten()).rename("sales")


def fitted(x, y, likelihood):
    table = pb.Preprocessing.learn(x, y, "regression")
    net = pb.MLP(table.num_features, likelihood.num_outputs(1), hidden=())
    model = pb.BNN(net, likelihood=likelihood)
    return pb.fit(model, (x, y), pb.MAP(epochs=500), preprocessing=table, progress=False)


@pytest.mark.parametrize(
    ("memory", "shops", "likelihood"),
    [(0.9, 1, pb.Gaussian()), (1.0, 1, pb.Gaussian()), (0.8, 6, pb.MixtureDensity(2))],
)
def test_one_step_forecasts_come_near_the_best_possible(memory, shops, likelihood, tmp_path):
    x, y = series(memory, 1200 // shops, shops)
    fitted(x[:900], y[:900], likelihood).save(tmp_path / "post")
    post, order = pb.load(tmp_path / "post"), np.random.default_rng(0).permutation(1200)
    x, y, is_new = x.iloc[order], y.iloc[order], order >= 900
    forecast = post.forecast(x, y, rows=is_new)
    low, high = (end.numpy() for end in forecast.interval(0.9))
    assert np.sqrt(np.square(forecast.mean.numpy() - y[is_new]).mean()) < 1.25
    assert 0.85 < ((low <= y[is_new]) & (y[is_new] <= high)).mean() < 0.95
    assert forecast.log_prob(y[is_new]).mean() > post.predict(x[is_new]).log_prob(y[is_new]).mean()


def test_a_forecast_uses_no_later_target_and_widens_with_the_horizon():
    x, y = series(0.9, 640)
    post = fitted(x[:600], y[:600], pb.Gaussian())
    cut = post.forecast(x, y.where(y.index < 610), rows=range(610, 640))
    assert float(cut.mean[0]) == pytest.approx(float(post.forecast(x, y).mean[610]), rel=1e-6)
    assert (cut.std.diff() > 0).all() and cut.std[-1] > 1.7 * cut.std[0]
    assert post.forecast(x, y * np.nan).mean.equal(post.predict(x).mean)


def test_independent_errors_leave_nothing_to_forecast_from():
    x, y = series(0.0, 640)
    post = fitted(x[:600], y[:600], pb.Gaussian())
    assert post.preprocessing.autocorrelation is None
    assert post.forecast(x, y).mean.equal(post.predict(x).mean)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def cli(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return cli


def test_the_command_line_forecasts_rows_whose_target_is_empty(cli):
    x, y = series(0.9, 600)
    x.assign(sales=y).to_csv("sales.csv", index=False)
    printed = cli("compare sales.csv --target sales --method MAP(epochs=300) --out out").out
    assert "One step ahead" in printed and "repeating the last value" in printed
    (scores,) = pd.read_csv("out/metrics.csv").to_dict("records")
    assert scores["one_step_rmse"] < 0.7 * min(scores["rmse"], scores["one_step_persistence_rmse"])
    x.assign(sales=y.where(y.index < 599)).to_csv("new.csv", index=False)
    rows = pd.read_csv(io.StringIO(cli("predict out/map.safetensors new.csv").out))
    expected = pd.read_csv("out/predictions.csv")
    assert len(rows) == 600
    assert rows["mean"][599] == pytest.approx(expected["one_step_mean"].iloc[-1])
    assert rows["mean"][598] == pytest.approx(expected["mean"].iloc[-2])


def test_the_command_line_takes_events_weights_and_exposures(cli):
    random = np.random.default_rng(0)
    x, ends, years = random.normal(size=400), random.lognormal(1, 1, 400), random.uniform(1, 9, 400)
    life = np.exp(1 + x / 2 + random.normal(0, 0.5, 400))
    table = {"x": x, "years": years, "claims": random.poisson(years * np.exp(x / 2)), "w": years}
    table |= {"life": life.clip(None, ends), "died": np.where(life < ends, "yes", "no")}
    pd.DataFrame(table).to_csv("t.csv", index=False)
    pd.DataFrame({"x": [0.0], "years": [100]}).to_csv("new.csv", index=False)
    quick = "--method MAP(epochs=300) --weight w"
    cli(
        f"compare t.csv --target life --event died --ignore claims --ignore years {quick} "
        f"--likelihood log-normal --out out"
    )
    assert list(pd.read_csv("out/metrics.csv")) == ["method", "nll", "seconds"]
    line = pd.read_csv(io.StringIO(cli("predict out/map.safetensors new.csv").out))
    assert line["mean"][0] == pytest.approx(np.exp(1.125), rel=0.2)
    cli(f"fit t.csv --target claims --exposure years --ignore life --ignore died {quick} --out p")
    line = pd.read_csv(io.StringIO(cli("predict p new.csv").out))
    assert line["mean"][0] == pytest.approx(100, rel=0.15)
    assert "'x' must hold 1 and 0" in cli("fit t.csv --target life --event x --out p", 2).err
