"""What a fit costs in memory and in waits for the device."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyrobnn as pb
from pyrobnn.inference import limits
from tests.problems import QUICK, regression, small_net

pytestmark = pytest.mark.filterwarnings("ignore::pyrobnn.PyroBNNWarning")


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
    monkeypatch.setattr("pyrobnn.inference.methods.map.adam", lambda *_, **__: pytest.fail())
    model = pb.BNN(pb.MLP(3, 1, hidden=[200, 200]), likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match=f"GB are here.*{remedy}"):
        pb.fit(model, regression(5000), method)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    cpu, file = torch.device("cpu"), tmp_path / "memory.max"
    monkeypatch.setattr(limits, "_CONTAINER_LIMITS", [file])
    file.write_text("max\n")
    assert limits.total_memory(cpu) > 2**29
    file.write_text("1000\n")
    assert limits.total_memory(cpu) == 1000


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
            pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), LOOPS[name](steps))
        counts.append(reads.count)
    assert counts[0] > 0
    assert counts[1] - counts[0] < 30
