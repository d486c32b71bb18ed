"""Work that is spread over processes and ranks, and processes that die."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import pyrobnn as pb
from tests import ranks_script
from tests.problems import regression, summary

ROOT = Path(__file__).parents[3]
SAMPLER = pb.SGHMC(num_samples=5, num_chains=2, warmup_steps=1, steps_per_sample=3, step_size=1e-3)


def model_with(layer):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 5), layer, nn.Linear(5, 1))
    return pb.BNN(net, likelihood=pb.Gaussian())


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_keeps_the_draws_of_workers(ctrl_c):
    endless = replace(SAMPLER, num_samples=100_000, warmup_steps=0)

    def interrupt_once_saved(folder):
        while len(list(Path(folder).glob("pyrobnn-checkpoint-*/[!.]*draws-0.*"))) < 2:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as tmp:
        patch.setattr("tempfile.tempdir", tmp)
        threading.Thread(target=interrupt_once_saved, args=(tmp,), daemon=True).start()
        with pytest.warns(pb.PyroBNNWarning, match="interrupted"):
            post = pb.fit(model_with(nn.Tanh()), regression(), endless, workers=2)
        assert not list(Path(tmp).glob("pyrobnn-checkpoint-*"))
    assert post.draws["0.weight"].shape[1] > 1
    assert post.predict(regression()[0]).epistemic_std.min() > 0


def test_a_dead_worker_raises_and_its_neighbours_work_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    parent, doomed = os.getpid(), tmp_path / "doomed"

    class Fatal(nn.Module):
        """Kills a worker once two members have finished."""

        def forward(self, x):
            done = len(list(tmp_path.glob("*/member-*state*")))
            if os.getpid() != parent and doomed.exists() and done >= 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return x.tanh()

    method, x = pb.Ensemble(method=pb.MAP(epochs=5), size=4), regression()[0]
    whole = pb.fit(model_with(Fatal()), regression(), method)
    doomed.touch()
    with pytest.raises(pb.WorkerError, match="died") as caught:
        pb.fit(model_with(Fatal()), regression(), method, workers=2)
    (kept,) = tmp_path.glob("pyrobnn-checkpoint-*")
    assert str(kept) in caught.value.__notes__[0]
    resumed = pb.fit(model_with(Fatal()), regression(), method, checkpoint=kept)
    assert torch.equal(summary(resumed.predict(x)), summary(whole.predict(x)))


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    """Run `ranks_script` under torchrun, on two gloo ranks of this machine."""
    out = tmp_path_factory.mktemp("ranks")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, *launch, f"--master-port={port}", ranks_script.__file__, str(out)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return out, [torch.load(out / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("name", ranks_script.METHODS)
def test_two_ranks_give_the_result_of_one_process(name, by_rank):
    alone, rows = ranks_script.outcome(name, seed=0)
    for found in by_rank[1]:
        if "laplace" in name or "batches" in name:
            torch.testing.assert_close(found[name][0], alone, rtol=1e-6, atol=1e-9)
        else:
            assert all(torch.equal(found[name][0][key], alone[key]) for key in alone)
    first, second = (found[name][1] for found in by_rank[1])
    if "laplace" in name:  # the pass for the curvature is cut in two
        assert (rows - first, rows - second) == (151, 150)
    elif "batches" in name:  # each of 30 steps or more saves 16 rows
        assert max(first, second) <= rows - 30 * 16
    else:  # only the checks of the network, on a few rows, are made twice
        assert first == second and 0 < first + second - rows < 150


def test_ranks_resume_a_chain_that_they_shared(by_rank):
    first, *others = (draws for found in by_rank[1] for draws in found["one chain"])
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_ivon_under_distributed_data_parallel_matches_one_process(by_rank):
    for found in by_rank[1]:
        torch.testing.assert_close(found["ddp"], ranks_script.own_loop(0, 1))


def test_a_fault_on_one_rank_raises_on_all(by_rank):
    for found in by_rank[1]:
        assert "Rank 1 was given another fit than rank 0; what differs: data" in found["other data"]
        assert "what differs: workers" in found["workers"]
        assert found["failure"] == "ValueError: broken ['This happened on rank 1.']"


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
def test_no_thread_of_the_group_outlives_the_interpreter(by_rank):
    for rank, found in enumerate(by_rank[1]):
        assert "gloo" in found["threads"]
        assert "gloo" not in (by_rank[0] / f"threads-{rank}.txt").read_text()


def test_ranks_share_a_study(by_rank, tmp_path):
    ranks_script.run_study(tmp_path)
    shared, alone = (ranks_script.scores(folder) for folder in (by_rank[0], tmp_path))
    assert len(alone) == 2
    assert shared.equals(alone)
