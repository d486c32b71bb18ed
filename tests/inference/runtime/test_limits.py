"""What a fit costs in memory and in waits for the device."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyrobnn as pb
from pyrobnn.inference.runtime import limits
from tests.problems import QUICK, regression, small_net


@pytest.mark.parametrize(
    ("method", "remedy"),
    [
        (pb.NUTS(), "SGHMC"),
        (pb.SWAG(), "num_snapshots"),
        (pb.VI(guide="full"), "low_rank"),
        (pb.Laplace(structure="full"), "kron"),
        (pb.Ensemble(method=pb.Laplace(structure="full")), "kron"),
    ],
)
def test_what_cannot_fit_is_refused_before_training(method, remedy, monkeypatch):
    monkeypatch.setattr(limits, "total_memory", lambda device: 2**24)
    monkeypatch.setattr("pyrobnn.inference.training.map.train", lambda *_, **__: pytest.fail())
    model = pb.BNN(pb.MLP(3, 1, hidden=[200, 200]), likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match=f"GB are here.*{remedy}"):
        pb.fit(model, regression(5000), method)


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("groups", "root", "system", "files"),
    [
        ("0::/", "/", V2, {"memory.max": 1000}),
        ("0::/job/step", "/", V2, {"job/memory.max": 1000, "job/step/memory.max": "max"}),
        ("0::/job", "/", V2, {"memory.max": 9000, "job/memory.max": 1000, "other/memory.max": 1}),
        (
            "5:cpu:/other\n4:blkio,memory:/job/step\n0::/",
            "/",
            V1,
            {"job/memory.limit_in_bytes": 1000, "job/step/memory.limit_in_bytes": 2**63 - 4096},
        ),
        ("4:memory:/docker/a/job", "/docker/a", V1, {"job/memory.limit_in_bytes": 1000}),
        ("4:memory:/", "/docker/a", V1, {"memory.limit_in_bytes": 1000}),
    ],
    ids=["container", "v2 parent", "v2 own", "v1 parent", "v1 in a container", "v1 namespace"],
)
def test_the_lowest_limit_of_any_cgroup_above_counts(
    groups, root, system, files, tmp_path, monkeypatch
):
    mount = tmp_path / "control groups"
    for name, limit in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{limit}\n")
    escaped = str(mount).replace(" ", "\\040")
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(
        f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 {root} {escaped} rw shared:4 - {system}\n"
    )
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    assert limits.total_memory(torch.device("cpu")) == 1000


def test_a_system_without_sysconf_or_cgroups_reports_its_own_memory(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=6 * 2**30))
    assert limits.total_memory(torch.device("cpu")) == 6 * 2**30


class Reads(TorchDispatchMode):
    """Counts the operations that would make a GPU's host wait."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "equal")
        return function(*arguments, **(options or {}))


LOOPS = {
    "map": lambda steps: pb.MAP(epochs=steps),
    "vi": lambda steps: pb.VI(epochs=steps),
    "sghmc": lambda steps: replace(QUICK["sghmc"], steps_per_sample=steps // 6, step_size=1e-3),
}


@pytest.mark.parametrize("name", LOOPS)
def test_no_number_is_read_back_at_every_step(name):
    counts = []
    for steps in (60, 180):
        with Reads() as reads:
            pb.fit(
                pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(300), LOOPS[name](steps)
            )
        counts.append(reads.count)
    assert counts[0] > 0
    assert counts[1] - counts[0] < 30
