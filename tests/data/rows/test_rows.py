import itertools

import pytest
import torch
from torch.utils import data

from pyrobnn import DataError
from pyrobnn.data.rows.rows import Rows, digest

X, Y = torch.arange(20.0).reshape(10, 2), torch.arange(10)


class Pairs(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return X[row], Y[row]


def rows(source):
    return Rows(source, dtype=torch.float64, device=torch.device("cpu"))


SOURCES = {
    "arrays": lambda: (X.numpy(), Y.numpy()),
    "tensor dataset": lambda: data.TensorDataset(X, Y),
    "dataset": Pairs,
    "loader": lambda: data.DataLoader(Pairs(), batch_size=4, shuffle=True, drop_last=True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_gives_all_rows_in_order_and_equally_often(source):
    wrapped = rows(SOURCES[source]())
    x, y = wrapped.tensors()
    assert x.dtype == torch.float64
    assert x.equal(X.double())
    assert y.equal(Y)
    batches = list(itertools.islice(wrapped.shuffled(4, torch.Generator().manual_seed(0)), 5))
    assert torch.cat([y for _, y in batches]).bincount().tolist() == [2] * 10
    assert all(x[:, 0].equal(2.0 * y) for x, y in batches)


def test_a_loader_over_a_subset_counts_only_that_subset():
    loader = data.DataLoader(Pairs(), batch_size=2, sampler=data.SubsetRandomSampler([1, 5, 7]))
    assert rows(loader).tensors()[1].tolist() == [1, 5, 7]


def test_dict_rows_keep_their_keys():
    source = data.StackDataset(ids=X, labels=Y)
    x, y = rows(source).tensors()
    assert list(x) == ["ids"]
    assert y.equal(Y)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (data.DataLoader(Pairs(), sampler=data.WeightedRandomSampler([1.0] * 10, 10)), "sampler"),
        ((X, Y[:9]), "10 rows but y has 9"),
        ((X[:0], Y[:0]), "no rows"),
        (X, r"pair \(x, y\)"),
        (([["a"], ["b"]], [0, 1]), "must hold numbers"),
    ],
)
def test_unusable_data_are_refused(source, message):
    with pytest.raises(DataError, match=message):
        rows(source)


def test_the_digest_ignores_order_but_not_pairing():
    order = torch.randperm(10)
    assert digest((X, Y)) == digest((X[order].double(), Y[order]))
    assert digest((X, Y)) != digest((X, Y[order]))
