"""A table file's rows are held out as the model will meet them."""

import numpy as np
import pandas as pd
import pytest

from pyrobnn.study.datasets import Data, load_split


@pytest.fixture
def cut(tmp_path):
    def cut(columns, number=0, copies=1, **keys):
        random = np.random.default_rng(0)
        frame = pd.DataFrame(
            {"a": random.normal(size=100), "y": random.normal(size=100), **columns}
        )
        frame = pd.concat([frame] * copies).sample(frac=1, random_state=0)
        frame.to_csv(tmp_path / "t.csv", index=False)
        return load_split(Data(source=str(tmp_path / "t.csv"), target="y", **keys), number)

    return cut


DAYS = pd.date_range("2024-01-01", periods=100)


def test_dates_put_validation_after_training_and_testing_last(cut):
    split = cut({"day": DAYS}, 3, valid_fraction=0.25)
    days = [sorted(pair[0]["day"]) for pair in (split.train, split.valid, split.test)]
    assert days == [list(DAYS[:60]), list(DAYS[60:80]), list(DAYS[80:])]
    assert split.preprocessing.time == "day"


def test_several_splits_by_time_test_periods_of_their_own(cut):
    for number, start in ((0, 90), (1, 80)):
        split = cut({"day": DAYS}, number, splits=(0, 1))
        assert sorted(split.test[0]["day"]) == list(DAYS[start : start + 10])
        assert sorted(split.train[0]["day"]) == list(DAYS[:start])


@pytest.mark.parametrize("ignore", [(), ("no",)])
def test_a_counter_can_be_the_time(cut, ignore):
    split = cut({"No": range(100)}, time="no", ignore=ignore)
    assert sorted(split.test[0]["No"]) == list(range(80, 100))
    used = [column.name for column in split.preprocessing.columns if column.num_features]
    assert ("No" in used) == (not ignore)


def test_a_random_split_can_be_asked_for(cut):
    split = cut({"day": DAYS}, split="random")
    assert split.test[0]["day"].min() < DAYS[50] and "at random, as asked" in split.notes[-1]


@pytest.mark.parametrize("keys", [{}, {"split": "random"}, {"group": "batch"}])
def test_copies_of_a_row_stay_in_one_part(cut, keys):
    columns = {"batch": np.arange(100) % 10} if "group" in keys else {}
    split = cut(columns, copies=3, valid_fraction=0.2, **keys)
    parts = [set(pair[0]["a"]) for pair in (split.train, split.valid, split.test)]
    assert sum(map(len, parts)) == 100 and min(map(len, parts)) > 10


def test_a_class_that_only_the_latest_rows_have_is_not_scored(cut):
    split = cut({"day": DAYS, "y": ["a", "b"] * 48 + ["late"] * 4})
    assert set(split.test[1]) == {"a", "b"} and "4 test rows are left out" in split.notes[-1]
