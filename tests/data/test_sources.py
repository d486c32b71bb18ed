"""Loaders with samplers of their own, and streams."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import pyrobnn as pb
from pyrobnn.data.rows.rows import Rows
from tests.problems import regression, small_net


class Stream(IterableDataset):
    def __init__(self, rows, size):
        self.rows, self.size = iter(rows), size

    def __iter__(self):
        return self.rows

    def __len__(self):
        return self.size


def fitted(data):
    torch.manual_seed(0)
    model = pb.BNN(small_net(), likelihood=pb.Gaussian())
    return pb.fit(model, data, pb.MAP(epochs=5, batch_size=8), progress=False)


def test_a_stream_that_runs_once_is_fitted_as_its_rows_are():
    x, y = regression(40)
    post = fitted(DataLoader(Stream(zip(x, y, strict=True), 40), 8))
    expected = fitted(DataLoader(list(zip(x, y, strict=True)), 8)).predict(x).mean
    torch.testing.assert_close(post.predict(Stream(x, 40)).mean, expected)
    with pytest.raises(pb.DataError, match="states 41 rows, but yields 40"):
        fitted(Stream(zip(x, y, strict=True), 41))


def test_a_samplers_buckets_stay_together_and_every_row_counts_once():
    lengths = torch.randperm(40)
    buckets = [rows.tolist() for rows in lengths.argsort().split(8)]
    loader = DataLoader([(n[None].float(), n) for n in lengths], batch_sampler=buckets)
    rows = Rows(loader, dtype=torch.float32, device=torch.device("cpu"))
    stream = rows.shuffled(rows.batch_size, torch.Generator().manual_seed(0))
    epoch = torch.stack([next(stream)[1] for _ in range(5)])
    assert epoch.flatten().sort().values.equal(torch.arange(40))
    assert (epoch.amax(1) - epoch.amin(1)).eq(7).all()


@pytest.mark.parametrize("sampler", [WeightedRandomSampler([1.0] * 40, 40), iter([0, 0, 1] * 13)])
def test_a_sampler_that_weights_rows_is_refused(sampler):
    with pytest.raises(pb.DataError, match="how much rows count"):
        fitted(DataLoader(TensorDataset(*regression(40)), 8, sampler=sampler))
