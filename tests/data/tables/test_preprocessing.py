import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import DataError, FormatError


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "Unit Price": rng.normal(50, 9, 40),
            "colour": ["red", "green", "blue", "red"] * 10,
            "day": pd.date_range("2024-01-01", periods=40),
            "site": 3.0,
            "serial": [f"S{n}" for n in range(40)],
            "id": np.arange(40),
        }
    )
    return x, pd.Series(rng.normal(100, 20, 40), name="sales")


def test_numbers_are_standardised_from_the_training_rows_only():
    train, test = np.random.default_rng(0).normal(3, 5, (2, 30, 4))
    learned = Preprocessing.learn(train, test[:, 0], "regression")
    np.testing.assert_allclose(learned.inputs(test), StandardScaler().fit(train).transform(test))
    assert learned.target_shift == pytest.approx(test[:, 0].mean())
    assert learned.target_scale == pytest.approx(test[:, 0].std())
    np.testing.assert_array_equal(learned.observed(torch.tensor(test[:, :1])), test[:, 0])


def test_each_kind_of_column(table):
    learned = Preprocessing.learn(*table, "regression")
    assert [c.kind for c in learned.columns] == ["number", "category", "date"] + ["ignored"] * 3
    features = learned.inputs(table[0])
    assert features.shape == (40, learned.num_features) == (40, 1 + 3 + 3)
    assert features[0, 1:4].tolist() == [-0.25, -0.25, 0.5]
    torch.testing.assert_close(features[0, 5:], features[7, 5:])  # the same weekday
    torch.testing.assert_close(features.mean(0), torch.zeros(7, dtype=torch.float64))


def test_columns_are_matched_by_name_and_arrays_by_position(table):
    x, y = table
    learned = Preprocessing.learn(x, y, "regression")
    retyped = pd.DataFrame(
        {
            "extra": 1,
            "DAY": x["day"].astype(str),
            " colour": x["colour"].str.upper(),
            "unit_price": x["Unit Price"],
        }
    )
    assert torch.equal(learned.inputs(retyped), learned.inputs(x))
    assert torch.equal(learned.inputs(x.to_numpy()), learned.inputs(x))
    with pytest.raises(DataError, match=r"no column 'colour'.*'color'"):
        learned.inputs(x.rename(columns={"colour": "color"}))
    with pytest.raises(DataError, match=r"the 6 columns.*\(40, 2\)"):
        learned.inputs(np.zeros((40, 2)))


def test_a_column_never_stands_in_for_its_namesake():
    x = pd.DataFrame({"t": [1.0, 2, 3], "T": [9.0, 5, 7]})
    with pytest.raises(DataError, match="no column 't'"):
        Preprocessing.learn(x, [1, 2, 3], "regression").inputs(x[["T"]])


def test_a_new_category_is_unknown(table):
    x, y = table
    learned = Preprocessing.learn(x, y, "regression")
    features, strange = learned.features(x.assign(colour="mauve"))
    assert np.isnan(features[:, 1:4]).all() and strange[:, 1:4].all() and not strange[:, 0].any()
    assert not learned.inputs(x.assign(colour="mauve"))[:, 1:4].any()


def test_gaps_are_flagged_or_on_request_refused():
    x = pd.DataFrame({"a": [1.0, None, 5.0], "b": [1.0, 2.0, 3.0]})
    with pytest.raises(DataError, match="'a' has no value in row 1"):
        Preprocessing.learn(x, [1, 2, 3], "regression", fill_gaps=False)
    learned = Preprocessing.learn(x, [1, 2, 3], "regression")
    assert learned.inputs(x)[:, :2].tolist() == [[-1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize("bad", ["oops", np.inf])
def test_a_bad_number_is_named(bad):
    learned = Preprocessing.learn([[1.0], [2.0]], [1, 2], "regression")
    with pytest.raises(DataError, match=f"row 1 has '{bad}'"):
        learned.inputs([[1.0], [bad]])


def test_classes_keep_numeric_order_however_they_are_spelled():
    learned = Preprocessing.learn([[1], [2], [3]], [10.0, 2.0, 10.0], "classification")
    assert learned.classes == ("2", "10")
    assert learned.observed(["10", 2, 2.0]).tolist() == [1, 0, 0]
    with pytest.raises(DataError, match=r"is '7' in row 1.*2, 10"):
        learned.observed([2, 7])


def test_there_must_be_something_to_learn():
    with pytest.raises(DataError, match="every training row"):
        Preprocessing.learn([[1], [2]], [4, 4], "regression")
    with pytest.raises(DataError, match=r"No column is left.*constant"):
        Preprocessing.learn([[1], [1]], [4, 5], "regression")


def test_the_declaration_survives_json(table):
    learned = Preprocessing.learn(table[0], ["a", "b"] * 20, "classification")
    assert Preprocessing.from_declaration(json.loads(json.dumps(learned.declaration()))) == learned
    with pytest.raises(FormatError, match="damaged"):
        Preprocessing.from_declaration({"columns": [{"nmae": "a"}]})
