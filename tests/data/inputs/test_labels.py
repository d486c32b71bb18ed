"""Names and indices are honoured or refused, against the same fit on plain arrays."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import sparse
from torch import nn
from torch.utils.data import StackDataset

import pyrobnn as pb
from pyrobnn import diagnostics
from pyrobnn.data.inputs.arguments import as_inputs
from pyrobnn.data.inputs.containers import as_tensor
from tests.problems import small_net, summary

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(80, 3)), columns=list("abc"), index=RNG.permutation(80) + 100)
Y = pd.DataFrame({"u": 2 * X.a - X.b, "v": X.c}) + 0.1 * RNG.normal(size=(80, 2))
TRAIN, NEW = (X[:40], Y[:40]), (X[40:], Y[40:])
SWAPPED = X[40:][list("cab")], Y[40:][list("vu")]
MODE = pb.MAP(epochs=5)
LAPLACE = pb.Laplace(training=MODE)


def model(net=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pb.BNN(net or small_net(2), likelihood=pb.Gaussian())


@pytest.fixture(scope="module")
def post():
    return pb.fit(model(), TRAIN, LAPLACE)


def same(first, second):
    return summary(first).equal(summary(second))


TABLES = {
    "swapped": lambda x: x[list("cab")],
    "extra": lambda x: x.assign(note="text")[["note", *"bca"]],
    "no names": lambda x: pd.DataFrame(x.to_numpy()),
    "structured": lambda x: x[list("cab")].to_records(index=False),
    "xarray": lambda x: xr.DataArray(x[list("cab")]),
    "arrow": lambda x: pytest.importorskip("pyarrow").table(x[list("cab")]),
    "nullable": lambda x: x[list("cab")].convert_dtypes(),
}


@pytest.mark.parametrize("name", TABLES)
def test_columns_are_matched_by_name(post, name):
    assert same(post.predict(TABLES[name](NEW[0])), post.predict(NEW[0].to_numpy()))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[list("ab")], "no column 'c'"),
        (X.set_axis(list("abd"), axis=1), "no column 'c'"),
        (X.iloc[0], "is a Series"),
        (X[list("abca")], "two columns are 'a'"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(post, x, message):
    with pytest.raises(pb.DataError, match=message):
        post.predict(x)


def test_targets_are_matched_by_name_and_by_index(post):
    x, y = (part.to_numpy() for part in NEW)
    shuffled = SWAPPED[1].sample(frac=1, random_state=0)
    plain, named = post.predict(x), post.predict(SWAPPED[0])
    for result in ("log_prob", "cdf", "crps"):
        assert getattr(named, result)(shuffled).equal(getattr(plain, result)(y))
    draws = post.predictive_draws(SWAPPED[0], num_samples=3).log_prob(shuffled)
    assert draws.equal(post.predictive_draws(x, num_samples=3).log_prob(y))
    assert diagnostics.evaluate(post, (SWAPPED[0], shuffled)) == diagnostics.evaluate(post, (x, y))
    slices = [diagnostics.worst_slices(post, data) for data in (SWAPPED, NEW)]
    pd.testing.assert_frame_equal(*slices)
    assert post.was_fitted_on((TRAIN[0][list("cab")], TRAIN[1][::-1]))


@pytest.mark.parametrize("with_preprocessing", [False, True])
def test_a_fit_pairs_rows_by_index(with_preprocessing):
    x, y = TRAIN[0], TRAIN[1]["u"]
    table = pb.Preprocessing.learn(x, y, "regression") if with_preprocessing else None
    one = model(small_net())
    fits = [pb.fit(one, (x, own), MODE, preprocessing=table) for own in (y, y.sort_index())]
    assert same(*(fit.predict(x) for fit in fits))
    for other in (y.reset_index(drop=True), y.set_axis(y.index + 1)):
        with pytest.raises(pb.DataError, match=r"indices differ: row 0.*to_numpy"):
            pb.fit(one, (x, other), MODE, preprocessing=table)


def test_rows_that_may_have_been_renumbered_are_not_realigned():
    x = X.reset_index(drop=True).sample(frac=1, random_state=0)
    with pytest.raises(pb.DataError, match="indices differ"):
        pb.fit(model(), (x, Y.reset_index(drop=True)), MODE)


def test_names_hold_in_valid_init_members_and_files(post, tmp_path):
    one, method = model(), pb.Ensemble(method=MODE, size=2)
    first, second = (pb.fit(one, TRAIN, method, valid=valid) for valid in (NEW, SWAPPED))
    assert same(first.predict(NEW[0]), second.predict(SWAPPED[0]))
    second.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", small_net(2))
    assert same(first.predict(NEW[0]), loaded.predict(SWAPPED[0]))
    for members in (second.members, loaded.members):
        assert same(first.members[1].predict(NEW[0]), members[1].predict(SWAPPED[0]))
    on = [pb.fit(one, data, MODE, init=post) for data in (NEW, SWAPPED)]
    assert same(*(fit.predict(X.to_numpy()) for fit in on))


def test_a_learned_prior_hands_on_the_order_of_its_columns(post):
    later = pb.BNN(small_net(2), post.as_prior(), likelihood=pb.Gaussian())
    fits = [pb.fit(later, data, MODE) for data in (NEW, SWAPPED)]
    assert same(*(fit.predict(X) for fit in fits))
    renamed = NEW[0].set_axis(list("pqr"), axis=1)  # another task's own columns go by position
    assert same(pb.fit(later, (renamed, NEW[1]), MODE).predict(X.to_numpy()), fits[0].predict(X))


def test_a_stack_refuses_members_whose_columns_differ(post):
    other = pb.fit(model(), (TRAIN[0][list("cab")], TRAIN[1]), LAPLACE)
    with pytest.raises(pb.IncompatibleError, match="same columns in the same order"):
        pb.posterior.StackedPosterior({"one": post, "two": other}, {"one": 0.5, "two": 0.5})


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, wide, narrow):
        return self.layer(torch.cat([wide, narrow], 1))


def test_tables_inside_a_tuple_or_a_dict_are_matched_too():
    x = NEW[0]
    for pack in (lambda *parts: parts, lambda wide, narrow: {"narrow": narrow, "wide": wide}):
        post = pb.fit(model(Two()), (pack(X[["a", "b"]], X[["c"]]), Y), MODE)
        plain = post.predict(pack(x[["a", "b"]], x[["c"]].to_numpy()))
        named = post.predict(pack(x[["b", "a"]][::-1], x[["c"]][::-1].sort_index()))
        order = torch.from_numpy(x.index.get_indexer(named.labels.index))
        torch.testing.assert_close(named.mean, plain.mean[order])
    with pytest.raises(pb.DataError, match="same form"):
        post.predict((x[["b", "a"]], x[["c"]]))


def test_the_axes_of_an_xarray_must_stay_as_they_were():
    x = xr.DataArray(RNG.normal(size=(80, 2, 2)), dims=("row", "time", "channel"))
    post = pb.fit(model(nn.Sequential(nn.Flatten(), nn.Linear(4, 2))), (x, Y.to_numpy()), MODE)
    with pytest.raises(pb.DataError, match="axes of the fit: 'time', 'channel'"):
        post.predict(x.transpose("row", "channel", "time"))


WHOLE = np.array([[1, 0], [0, 2], [3, 0]])
CONTAINERS = {
    "scipy": sparse.csr_array(WHOLE),
    "torch": torch.tensor(WHOLE).to_sparse(),
    "reversed": WHOLE[::-1].copy()[::-1],
    "read-only": np.broadcast_to(WHOLE, WHOLE.shape),
    "big-endian": WHOLE.astype(">f4"),
    "unsigned": WHOLE.astype(np.uint16),
    "half": WHOLE.astype(np.float16),
    "long": WHOLE.astype(np.longdouble),
    "nothing masked": np.ma.masked_array(WHOLE),
    "categorical": pd.DataFrame(WHOLE).astype("category"),
    "nullable": pd.DataFrame(WHOLE).astype({0: "Int8", 1: "Float32"}),
    "sparse columns": pd.DataFrame(WHOLE).astype(pd.SparseDtype(int, 0)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_give_their_numbers(name):
    assert (as_inputs(CONTAINERS[name]) + 0).tolist() == WHOLE.tolist()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_equal(WHOLE, 2), "masked"),
        (list(np.ma.masked_equal(WHOLE, 2)), "masked"),
        (pd.DataFrame({"a": [1, 2], "day": pd.date_range("2020", periods=2)}), "'day'.*preproc"),
        (pd.DataFrame({"a": [1, 2], "town": pd.Categorical(["x", "y"])}), "'town'.*preproc"),
        (np.array(["2020-01-01"], "datetime64[D]"), "must hold numbers"),
        (sparse.eye_array(10**5), "too large to make dense"),
    ],
)
def test_what_is_no_array_of_numbers_is_refused(x, message):
    with pytest.raises(pb.DataError, match=message):
        as_inputs(x)


def test_what_is_masked_or_not_available_is_missing():
    for y in (np.ma.masked_equal([1, 2], 2), pd.Series([1, pd.NA], dtype="Int64")):
        assert as_tensor(y, "y").isnan().tolist() == [False, True]
    rows = StackDataset(np.ma.masked_greater(X.to_numpy(), 2), Y.to_numpy())
    with pytest.raises(pb.DataError, match="x has NaN in row"):
        pb.fit(model(), rows, MODE)
