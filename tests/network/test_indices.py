import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from tests.problems import QUICK
from tests.zoo import Wired

LOOKUPS = {
    "embedding": lambda m, x: m.words(x).mean(1),
    "bag": lambda m, x: F.embedding_bag(x, m.words.weight),
    "one-hot": lambda m, x: F.one_hot(x, 7).float().mean(1) @ m.words.weight,
    "indexing": lambda m, x: m.words.weight[x].mean(1),
}


def fit(wiring, data, **options):
    net = Wired(wiring, words=nn.Embedding(7, 2), few=nn.Embedding(2, 2))
    return pb.fit(pb.BNN(net, likelihood=pb.Categorical()), data, QUICK["map"], **options)


@pytest.mark.parametrize("row", [1, 23, 39])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_first_row_with_an_id_out_of_range_is_named(lookup, row):
    x, y = torch.randint(7, (40, 3)), torch.randint(2, (40,))
    x[39, 0], x[row, 1] = 99, 7
    for data in ((x, y), DataLoader(TensorDataset(x, y), 8)):
        with pytest.raises(pb.DataError, match=f"out of range in row {row} "):
            fit(LOOKUPS[lookup], data)


def test_each_column_is_held_to_its_own_table():
    def wiring(m, x):
        return m.words(x[:, 0].long()) + m.few(x[:, 1].long())

    x, y = torch.stack([torch.arange(7.0), torch.ones(7)], 1), torch.arange(7) % 2
    bad = x.index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(-1.0))
    with pytest.raises(pb.DataError, match=r"In valid: .* row 0 .* id -1 .* 0 to 1"):
        fit(wiring, (x, y), valid=(bad, y))


def test_ids_that_are_too_large_only_together_pass():
    x, y = torch.tensor([[6, 0], [0, 6], [3, 3]]), torch.tensor([0, 1, 0])
    assert fit(lambda m, x: m.words(x.sum(1)), (x, y)).record.num_data == 3
