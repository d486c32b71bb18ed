import numpy as np
import pandas as pd
import pytest

from pyrobnn.data.tables.partition import distinct_rows, group_column, split_rows, time_column
from pyrobnn.errors import DataError, SettingError


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "a": rng.normal(size=200),
            "colour": rng.choice(list("abcdef"), 200),
            "age": rng.integers(20, 60, 200),
            "subjectID": np.arange(200) % 40,
            "birth date": pd.date_range("2030", periods=200),
            "day": rng.permutation(pd.date_range("2020", periods=100).repeat(2)),
        }
    )
    return x, rng.normal(size=200)


def test_numbers_under_any_name_are_groups_if_their_order_means_nothing():
    rng = np.random.default_rng(0)
    level, a, noise = np.arange(300) % 30, *rng.normal(size=(2, 300))
    x, rest = pd.DataFrame({"q": 7 * level, "a": a}), 3 * a + 0.3 * noise
    assert group_column(x, y=rest + rng.normal(size=30)[level]) == "q"
    for smooth in (0, level, np.sin(level / 3), level > 12):
        assert group_column(x, y=rest + 3 * smooth) is None


def test_copies_are_seen_through_a_key_under_any_name():
    rows = np.random.default_rng(0).normal(size=(30, 3)).repeat(2 + np.arange(30) % 4, 0)
    x = pd.DataFrame(rows[:, :2]).assign(key=13 * np.arange(len(rows)))
    assert len(distinct_rows(x, rows[:, 2])) == 30


def test_time_and_groups_are_found_named_or_declined(table):
    x, y = table
    assert (time_column(x), group_column(x)) == ("day", "subjectID")
    assert (time_column(x, "AGE"), group_column(x, "colour")) == ("age", "colour")
    assert time_column(x, False) is group_column(x, False) is None
    assert group_column(x.drop(columns="subjectID")) is None
    assert group_column(pd.DataFrame({"7": "P" + x["subjectID"].astype(str)})) == "7"
    thrice = pd.concat([x[["a"]].assign(id=range(200))] * 3)
    assert group_column(thrice, y=np.tile(y, 3)) is None
    with pytest.raises(DataError, match="'colour' must hold dates"):
        time_column(x, "colour")
    with pytest.raises(SettingError, match="group must be a column's name"):
        group_column(x, True)


def test_the_latest_rows_are_held_out_and_a_time_is_never_parted(table):
    x, y = table
    parts = split_rows(x, y, 41, time="day")
    assert x["day"][parts.train].max() < x["day"][parts.test].min()
    assert len(parts.test) in (40, 42) and "latest" in parts.reason


def test_half_of_the_held_out_rows_are_new_groups(table):
    x, y = table
    parts = split_rows(x, y, 40, group="subjectID")
    known = x["subjectID"][parts.test].isin(x["subjectID"][parts.train])
    assert known.tolist() == (~parts.is_new).tolist()
    assert (len(parts.test), parts.is_new.sum()) == (40, 20)


def test_copies_stay_together_and_every_class_is_trained_on(table):
    x, y = table
    labels = np.tile(np.where(np.arange(200) == 7, 2, y > 0), 3)
    parts = split_rows(pd.concat([x] * 3), labels, 450, strata=labels)
    assert not set(parts.train % 200) & set(parts.test % 200)
    assert len(parts.test) == 450 and set(labels[parts.train]) == {0, 1, 2}


def by_chance():
    rng = np.random.default_rng(0)
    bits, scores = rng.integers(0, 2, (600, 3)), rng.integers(0, 5, (1500, 4))
    alike = (rng.normal(size=(2000, 1)) + 0.4 * rng.normal(size=(2000, 8))).round().clip(-2, 2)
    code, short = rng.integers(0, 30, 600), rng.normal(size=100)
    return {
        "bits": (bits, bits.sum(1) + rng.normal(size=600) > 1.5),
        "scores": (scores, (scores.sum(1) + rng.normal(size=1500)).round()),
        "correlated answers": (alike, alike.sum(1) > 0),
        "a label decides": (code.astype(str), code % 2),
        "rounded": (short.round(1), short > 0),
    }


@pytest.mark.parametrize("name", by_chance())
def test_rows_that_are_equal_by_chance_all_count(name):
    x, y = by_chance()[name]
    assert pd.DataFrame(x).assign(y=y).duplicated().mean() > 0.2
    assert len(distinct_rows(pd.DataFrame(x), y)) == len(y)


def test_copies_count_once_however_they_came():
    rng = np.random.default_rng(0)
    x, drawn = rng.normal(size=(80, 2)).round(2), rng.integers(0, 80, 200)
    assert len(distinct_rows(pd.DataFrame(x[drawn]), x[drawn, 0] > 0)) == len(set(drawn))
    x, y = by_chance()["scores"]
    assert len(distinct_rows(pd.DataFrame(np.tile(x, (3, 1))), np.tile(y, 3))) == len(y)
