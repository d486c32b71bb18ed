"""A loader's settings are kept, and its workers are started once."""

import gc
import itertools
import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils import data

import pyrobnn as pb
from pyrobnn.data.rows.rows import Rows
from tests.problems import regression, small_net

X, Y = regression(24)


class Opened(data.Dataset):
    """Like a file that each worker must open for itself."""

    def __init__(self, log):
        self.log, self.x = log, None

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return self.x[row], Y[row]


def open_file(worker):
    dataset = data.get_worker_info().dataset
    dataset.x = X
    with dataset.log.open("a") as log:
        print(os.getpid(), file=log)


def loader(log, **settings):
    return data.DataLoader(Opened(log), 8, num_workers=1, worker_init_fn=open_file, **settings)


@pytest.mark.filterwarnings("ignore:A chain hardly moved")
@pytest.mark.parametrize(
    "method",
    [
        pb.Laplace(training=pb.MAP(epochs=3)),
        pb.SGHMC(num_samples=3, num_chains=2, warmup_steps=1, steps_per_sample=2, step_size=1e-3),
    ],
)
def test_persistent_workers_serve_a_fit_and_its_predictions(method, tmp_path):
    model, own = pb.BNN(small_net(), likelihood=pb.Gaussian()), tmp_path / "log"
    given = loader(own, persistent_workers=True)
    found = pb.fit(model, given, method).predict(given)
    assert len(own.read_text().split()) == 1
    plain = data.DataLoader(list(zip(X, Y, strict=True)), 8)
    assert found.mean.equal(pb.fit(model, plain, method).predict(plain).mean)


def test_other_workers_last_as_long_as_the_fit(tmp_path):
    gc.collect()
    before = set(multiprocessing.active_children())
    pb.fit(
        pb.BNN(small_net(), likelihood=pb.Gaussian()), loader(tmp_path / "log"), pb.MAP(epochs=3)
    )
    assert len((tmp_path / "log").read_text().split()) == 1
    assert set(multiprocessing.active_children()) <= before


def test_passes_take_turns_without_losing_a_batch(tmp_path):
    def read(source):
        rows = Rows(source, dtype=X.dtype, device=X.device)
        passes = [rows.shuffled(5, torch.Generator().manual_seed(0)), rows.shard(1, 2).batches(3)]
        return [y.tolist() for _, y in itertools.chain(*zip(*passes, strict=False))]

    assert read(loader(tmp_path / "log", prefetch_factor=3)) == read((X, Y))


def test_workers_outlive_ctrl_c(tmp_path):
    rows = Rows(loader(log := tmp_path / "log"), dtype=X.dtype, device=X.device)
    assert rows.tensors()[1].equal(Y)
    os.kill(int(log.read_text()), signal.SIGINT)
    assert rows.tensors()[1].equal(Y)


def test_the_other_settings_reach_the_loader_that_reads(tmp_path, monkeypatch):
    context, used = multiprocessing.get_context(), []
    settings = {"pin_memory": True, "timeout": 50, "prefetch_factor": 3}
    rows = Rows(
        loader(tmp_path / "log", multiprocessing_context=context, **settings),
        dtype=X.dtype,
        device=X.device,
    )
    monkeypatch.setattr(data.DataLoader, "__iter__", lambda self: used.append(self) or iter(()))
    list(rows.batches(8))
    assert {name: getattr(used[0], name) for name in settings} == settings
    assert used[0].multiprocessing_context is context
