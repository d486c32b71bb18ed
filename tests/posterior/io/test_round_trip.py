"""Any posterior comes back from its file, in this process and in a new one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pyrobnn as pb
from pyrobnn.seeds import seeded
from tests.compatibility import METHODS, NEEDED_PRIORS
from tests.likelihoods import CASES
from tests.problems import regression, small_net, summary

# The samplers take only a few steps.
pytestmark = pytest.mark.filterwarnings(
    "ignore:A chain hardly moved",
    "ignore:The chains ran at a kinetic temperature",
)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(list(CASES)),
    method=st.sampled_from(["map", "laplace", "laplace, kron", "sghmc", "vi", "ensemble"]),
    layers=st.lists(
        st.tuples(
            st.integers(1, 4), st.booleans(), st.sampled_from([nn.LayerNorm, nn.BatchNorm1d])
        ),
        max_size=2,
    ),
    prior=st.builds(pb.Isotropic, st.none() | st.floats(0.01, 10)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    label=st.text(st.characters(exclude_characters=".", codec="utf-8"), max_size=4),
)
def test_a_file_gives_back_the_posterior_bit_for_bit(
    tmp_path_factory, name, method, layers, prior, dtype, label
):
    outputs, likelihood, data = CASES[name]

    def build(seed):
        net, width = nn.Sequential(), 3
        with seeded(seed):
            for size, bias, norm in layers:
                net.extend([nn.Linear(width, size, bias), norm(size), nn.Tanh()])
                width = size
            net.add_module(f"head {label}", nn.Linear(width, outputs))
        return net.to(dtype)

    (x, y), path = data(12), tmp_path_factory.getbasetemp() / "round-trip.safetensors"
    post = pb.fit(pb.BNN(build(0), prior, likelihood=likelihood), (x, y), METHODS[method])
    post.save(path)
    loaded = pb.load(path, build(1), likelihood=likelihood)
    assert (loaded.record, loaded.model.likelihood) == (post.record, post.model.likelihood)
    assert summary(loaded.predict(x, num_samples=4)).equal(summary(post.predict(x, num_samples=4)))
    torch.testing.assert_close(loaded.weights(2), post.weights(2), rtol=0, atol=0)


ELSEWHERE = """
import json, pathlib, sys, pyrobnn
from tests.problems import regression, small_net, summary
files = pathlib.Path(sys.argv[1]).iterdir()
posts = {f.stem: pyrobnn.load(f, None if f.stem == "built-in" else small_net()) for f in files}
print(json.dumps({n: summary(post.predict(regression()[0])).tolist() for n, post in posts.items()}))
"""


def test_a_new_process_gets_every_methods_predictions_from_a_fresh_network(tmp_path):
    expected = {}
    for name, method in (METHODS | {"built-in": METHODS["vi"]}).items():
        net = pb.MLP(3, 1, hidden=[4]) if name == "built-in" else small_net()
        model = pb.BNN(net, NEEDED_PRIORS.get(name, pb.Isotropic()), likelihood=pb.Gaussian())
        post = pb.fit(model, regression(), method, pretrained=name == "nuts")
        post.save(tmp_path / f"{name}.safetensors")
        expected[name] = pytest.approx(summary(post.predict(regression()[0])).tolist(), abs=1e-6)
    command = [sys.executable, "-c", ELSEWHERE, tmp_path]
    assert json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3])) == expected


def test_a_users_likelihood_never_loads_as_a_built_in_one_of_its_name(tmp_path):
    from pyrobnn.posterior.io import packing
    from tests import likelihoods

    own, (x, y), path = likelihoods.NegativeBinomial(), likelihoods.counts(), tmp_path / "post"
    post = pb.fit(pb.BNN(pb.MLP(x.shape[1], 1), likelihood=own), (x, y), pb.MAP(epochs=5))
    post.save(path)
    header, tensors = packing.read(path)
    del header["own_likelihood"]
    packing.write(tmp_path / "migrated", *packing.FORMAT.migrations[1](header, tensors))
    for file in (path, tmp_path / "migrated"):
        assert pb.load(file, likelihood=own).predict(x).std.equal(post.predict(x).std)
        with pytest.raises(pb.FormatError, match="class of your own"):
            pb.load(file, likelihood=pb.NegativeBinomial())
