import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import pyrobnn as pb
from pyrobnn.posterior.base import FORMS
from pyrobnn.posterior.io import packing
from tests import pyro_models
from tests.problems import QUICK, regression, small_net, summary

FIXTURES = Path(__file__).parent / "fixtures"


def load(path):
    return pb.load(path, pyro_models.with_network() if path.stem.startswith("pyro") else None)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "post.safetensors"
    pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), QUICK["laplace"]).save(path)
    return path


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.safetensors")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_files_of_every_format_version_still_open(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    post = load(path)
    assert post.record.method == expected["method"]
    x = expected["x"] if "group" not in expected else (expected["x"], expected["group"])
    x = tuple(map(torch.tensor, x)) if isinstance(x, tuple) else x
    found = summary(post.predict(x, num_samples=expected["num_samples"]))
    assert found.tolist() == pytest.approx(expected["summary"], rel=1e-4, abs=1e-6)


def test_there_are_fixtures_of_the_current_format():
    forms = {
        load(path).form for path in (FIXTURES / f"v{packing.FORMAT.version}").glob("*.safetensors")
    }
    assert forms == {
        name for name, form in FORMS.items() if form.__module__.startswith("pyrobnn.posterior")
    }


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (None, "weights of a Sequential"),
        (small_net(2), r"'2\.bias' is \(1,\) there and \(2,\) here"),
        (nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 1)), "Tanh.*ReLU"),
    ],
)
def test_another_architecture_is_refused(saved, net, message):
    with pytest.raises(pb.FormatError, match=message):
        pb.load(saved, net)


def test_damaged_foreign_and_newer_files_are_refused(saved, tmp_path):
    whole, other = saved.read_bytes(), tmp_path / "other.safetensors"
    for content, message in [
        (whole[:-9], "cut short"),
        (b"hello", "cut short"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
    ]:
        other.write_bytes(content)
        with pytest.raises(pb.FormatError, match=message):
            pb.load(other, small_net())
    save_file(small_net().state_dict(), other)
    with pytest.raises(pb.FormatError, match="not a pyrobnn posterior"):
        pb.load(other)
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), other, file.metadata() | {"pyrobnn_format": "999"})
    with pytest.raises(pb.FormatError, match="Upgrade"):
        pb.load(other)


def test_a_failed_write_leaves_the_earlier_file(saved, monkeypatch):
    post, before = pb.load(saved, small_net()), saved.read_bytes()

    def full_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("pyrobnn.tensor_files.save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        post.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_tied_weights_and_all_buffers_are_kept(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.out = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
            self.second.weight = self.first.weight
            self.register_buffer("shift", torch.randn(3), persistent=False)

        def forward(self, x):
            return self.out(self.second(self.first(x + self.shift).tanh()))

    (x, y), path = regression(), tmp_path / "post.safetensors"
    post = pb.fit(pb.BNN(Tied(), likelihood=pb.Gaussian()), (x, y), QUICK["laplace"])
    post.save(path)
    loaded = pb.load(path, Tied())
    assert summary(loaded.predict(x)).equal(summary(post.predict(x)))
    (state,) = loaded.weights(1)
    assert state["first.weight"].equal(state["second.weight"])
    Tied().load_state_dict(state)


def test_a_format_1_file_of_a_compiled_network_opens():
    folder = FIXTURES / "compiled"
    expected = json.loads((folder / "expected.json").read_text())
    found = summary(pb.load(folder / "laplace.v1", small_net()).predict(expected["x"]))
    assert found.tolist() == pytest.approx(expected["summary"], rel=1e-4, abs=1e-6)
