from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.runtime.checkpoints.folder import Checkpoint, Loop
from pyrobnn.posterior.forms.stacked import StackedPosterior
from pyrobnn.seeds import seeded
from pyrobnn.tensor_files import Format, checksum
from tests.problems import QUICK, regression, small_net, summary

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

MATRIX = torch.tensor([[0.0, 2, 0, 0], [0, 0, 0, 0], [3, 0, 0, 4], [0, 0, 0, 0]])
SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: dense.to_sparse() + dense.to_sparse().t(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "empty": lambda dense: (dense * (dense == 1)).to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
}


def test_a_stack_whose_header_passes_the_limit_of_safetensors(tmp_path):
    (x, y), path = regression(), tmp_path / "stack.safetensors"
    post = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), (x, y), QUICK["map"])
    post.record = replace(post.record, notes=("ü" * 400_000,))  # 2.4 MB as JSON
    names = [f"member {number}" for number in range(45)]
    stack = StackedPosterior(dict.fromkeys(names, post), dict.fromkeys(names, 1 / 45))
    stack.save(path)
    assert path.stat().st_size < 3e6
    loaded = pb.load(path, small_net())
    assert [member.record for member in loaded.members.values()] == [post.record] * 45
    assert summary(loaded.predict(x)).equal(summary(stack.predict(x)))


def test_weights_that_members_froze_are_stored_once(tmp_path):
    def net():
        return nn.Sequential(nn.Linear(3, 400), nn.Tanh(), nn.Linear(400, 1))

    (x, y), path = regression(), tmp_path / "post.safetensors"
    model = pb.BNN(net(), {"0": pb.Frozen(), "*": pb.Isotropic()}, likelihood=pb.Gaussian())
    post = pb.fit(model, (x, y), QUICK["ensemble"])
    post.save(path)
    assert sum(tensor.shape == (400, 3) for tensor in load_file(path).values()) == 1
    assert summary(pb.load(path, net()).predict(x)).equal(summary(post.predict(x)))


@pytest.mark.parametrize("kind", SPARSE)
def test_a_checkpoint_keeps_sparse_tensors_and_tells_them_apart(kind, tmp_path):
    matrix, place = SPARSE[kind](MATRIX), Checkpoint(tmp_path)

    class Holder:
        resumable = ("matrix",)

    before, after = Holder(), Holder()
    before.matrix, after.matrix = matrix, SPARSE[kind](torch.ones(4, 4))
    assert checksum("", {"": before.matrix}) != checksum("", {"": after.matrix})
    Loop(place, {"holder": before}).save(1, False)
    Loop(place, {"holder": after})
    assert after.matrix.layout == matrix.layout
    assert after.matrix.to_dense().equal(matrix.to_dense())
    assert checksum("", {"": before.matrix}) == checksum("", {"": after.matrix})


def test_a_sparse_tensor_with_an_index_out_of_range_is_refused(tmp_path):
    kind, path = Format("thing", "version", 1, {}), tmp_path / "file"
    broken = torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)
    kind.write(path, {}, {"broken": broken})
    with pytest.raises(pb.FormatError, match="damaged sparse tensor"):
        kind.read(path)


class Graph(nn.Module):
    """Mixes the inputs through one sparse buffer and one sparse attribute."""

    def __init__(self, sparse, dense):
        super().__init__()
        self.register_buffer("edges", sparse(dense))
        self.links, self.head = sparse(dense.T.contiguous()), nn.Linear(4, 1)

    def forward(self, x):
        return self.head((self.edges @ x.T + self.links @ x.T).T.tanh())


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_sparse_buffers_and_attributes_are_saved_and_checkpointed(kind, tmp_path):
    x, path = torch.randn(20, 4), tmp_path / "post.safetensors"

    def fit(dense):
        with seeded(0):
            model = pb.BNN(Graph(SPARSE[kind], dense), likelihood=pb.Gaussian())
        return pb.fit(model, (x, x[:, 0]), QUICK["laplace"], checkpoint=tmp_path / "checkpoint")

    post = fit(MATRIX)
    post.save(path)
    for other in (pb.load(path, Graph(SPARSE[kind], torch.eye(4))), fit(MATRIX)):
        assert summary(other.predict(x)).equal(summary(post.predict(x)))
    with pytest.raises(pb.FormatError, match="starting weights"):
        fit(2 * MATRIX)
