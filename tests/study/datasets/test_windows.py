import numpy as np
import pandas as pd
import pytest
import torch

from pyrobnn.errors import DataError, SettingError
from pyrobnn.study.datasets import Data, load_split


@pytest.fixture
def series():
    """A hundred hours whose level is the hour's number, so a window shows where it came from."""
    hours = np.arange(100)
    return pd.DataFrame(
        {
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h"),
            "wind": np.sin(hours),
            "shift": np.where(hours // 10 == 2, "night", "day"),
            "level": hours + 0.5,
        }
    )


@pytest.fixture
def load(tmp_path):
    def load(frame, **options):
        frame.to_csv(tmp_path / "series.csv", index=False)
        keys = {"target": "level", "time": "when", "window": 3, "ignore": ["shift"], **options}
        return load_split(Data(source=str(tmp_path / "series.csv"), **keys), 0)

    return load


def hours(x):
    return x.filter(like="level").to_numpy().astype(int).tolist()


def test_parts_follow_each_other_in_time_and_share_no_row(series, load):
    split = load(series.sample(frac=1, random_state=0), valid_fraction=0.25)
    parts = {(0, 60): split.train, (60, 80): split.valid, (80, 100): split.test}
    for (start, stop), (x, y) in parts.items():
        assert hours(x) == [[at - 3, at - 2, at - 1] for at in range(start + 3, stop)]
        assert y.tolist() == [at + 0.5 for at in range(start + 3, stop)]
    assert split.baselines == {"persistence_rmse": 1.0}


def test_every_step_is_scaled_by_the_training_period_alone(series, load):
    split = load(series)
    assert split.sizes == {"in_features": 6, "step_features": 2, "out_features": 1}
    rows = series[["wind", "level"]].to_numpy()
    scaled = (rows - rows[:80].mean(0)) / rows[:80].std(0)
    inputs = split.preprocessing.inputs(split.test[0])
    torch.testing.assert_close(inputs[0].reshape(3, 2), torch.tensor(scaled[80:83]))
    assert split.preprocessing.target_shift == 40


def test_no_window_spans_an_absent_row_or_a_missing_target(series, load):
    series.loc[10, "level"], series.loc[40, "wind"] = np.nan, np.nan
    split = load(series.drop(index=20), missing="fill", test_fraction=0.5)
    ends = [at for at in range(3, 51) if not {10, 20} & set(range(at - 3, at + 1))]
    assert hours(split.train[0]) == [[at - 3, at - 2, at - 1] for at in ends]
    last_step = split.preprocessing.inputs(split.train[0])[ends.index(41), -3:]
    assert last_step[:2].tolist() == [0, 1]  # the training mean, and a flag


def test_a_held_out_period_is_in_no_other_window(series, load):
    split = load(series, subgroup={"column": "shift", "values": ["night"]}, ood=["held-out"])
    assert np.unique(hours(split.ood["held-out"])).tolist() == list(range(20, 29))
    assert split.train[1].astype(int).tolist() == [*range(3, 20), *range(33, 80)]
    assert split.sizes["step_features"] == 2


def test_another_file_is_cut_into_the_same_windows(series, load, tmp_path):
    series[:5].iloc[:, ::-1].to_csv(tmp_path / "elsewhere.csv", index=False)
    split = load(series, ood=[str(tmp_path / "elsewhere.csv")])
    inputs = split.preprocessing.inputs
    assert torch.equal(inputs(split.ood["elsewhere"]), inputs(split.train[0][:2]))


def test_mistakes_are_named(series, load):
    for frame, options, error, message in [
        (pd.concat([series, series[5:6]]), {}, DataError, "repeats 2020-01-01 05:00.*line 102"),
        (series, {"time": "shift", "ignore": []}, DataError, "a date or a number"),
        (series, {"window": 20}, DataError, "'test' part.*Shorten"),
        (series, {"target": "shift"}, DataError, "forecasts numbers"),
        (series, {"time": None}, SettingError, "needs 'time'"),
        (series, {"threshold": 3}, SettingError, "does not apply to windows"),
    ]:
        with pytest.raises(error, match=message):
            load(frame, **options)


def test_beijing_agrees_with_the_raw_file(data_dir):
    split = load_split(Data(source="beijing-pm25", window=24, train_rows=10), 0, data_dir)
    level = pd.read_csv(data_dir / "beijing-pm25.csv.gz")["pm2.5"]
    start = level.dropna().index[-round(0.2 * level.count())]
    change = level.diff()[level[start:].rolling(25).count().eq(25).loc[lambda s: s].index]
    assert len(change) == len(split.test[1]) and split.sizes["step_features"] == 13
    assert split.baselines["persistence_rmse"] == pytest.approx(np.sqrt((change**2).mean()))
