import numpy as np
import pytest

from pyrobnn.errors import DataError, SettingError
from pyrobnn.study.datasets import Data, load_split, named


def test_a_subgroup_is_in_no_other_part_and_a_threshold_makes_classes():
    subgroup = {"column": "Age", "below": 30, "above": 65}
    data = Data(
        source="diabetes", threshold=200, subgroup=subgroup, ood=["held-out"], valid_fraction=0.2
    )
    split, table = load_split(data, 0), named.named_table("diabetes", None)
    inside = table.x["age"].between(30, 65)
    assert split.ood["held-out"].index.equals(table.x.index[~inside])
    parts = [split.train, split.valid, split.test]
    assert sorted(row for x, _ in parts for row in x.index) == list(table.x.index[inside])
    for _, y in parts:
        assert split.preprocessing.observed(y).tolist() == (table.y[y.index] >= 200).tolist()


def test_the_sinusoid_has_the_published_ranges_and_noise():
    whole = load_split(Data(source="sinusoid"), 0)
    (x, y), x_test = whole.train, whole.test[0]["x"]
    x = x["x"]
    assert (len(x), len(x_test)) == (1024, 2048)
    ranges = [x.min(), x.max(), x_test.min(), x_test.max()]
    assert ranges == pytest.approx([-0.1, 0.6, -0.25, 0.85], abs=0.01)
    curve = x + 0.3 * np.sin(2 * np.pi * x) + 0.3 * np.sin(4 * np.pi * x)
    slope = 1 + 0.6 * np.pi * np.cos(2 * np.pi * x) + 1.2 * np.pi * np.cos(4 * np.pi * x)
    assert ((y - curve) / slope)[slope.abs() > 2].std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"subgroup": {"column": "age"}}, SettingError, "must be like"),
        ({"subgroup": {"column": "age", "abov": 3}}, SettingError, "'above'"),
        ({"subgroup": {"column": "age", "above": 200}}, DataError, "takes 0 of the 442"),
        ({"subgroup": {"column": "sex", "values": [1, 3]}}, DataError, "names 3.*only 1, 2"),
        ({"threshold": 1000}, DataError, "nothing to learn"),
        ({"source": "breast-cancer", "threshold": 1}, DataError, "numeric target"),
        ({"source": "mnist", "threshold": 1}, SettingError, "does not apply"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        load_split(Data(**{"source": "diabetes", **options}), 0)
