"""Every method on awkward networks: it fits, predicts and survives saving."""

import subprocess
import sys

import pytest
import torch

import pyrobnn as pb
from tests import zoo
from tests.problems import QUICK, summary

pytestmark = pytest.mark.filterwarnings("ignore::pyrobnn.PyroBNNWarning")


@pytest.mark.parametrize("method", [name for name in QUICK if name not in ("nuts", "ensemble")])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_method_takes_the_network(name, method, tmp_path):
    net, x = zoo.build(name, rows=12, dtype=torch.float32)
    shape = zoo.SHAPED.get(name, (3,))
    likelihood = pb.Categorical() if shape else pb.Gaussian()
    y = torch.randint(3, (12, *shape[1:])) if shape else torch.randn(12)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), QUICK[method])
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", zoo.build(name, seed=1)[0])
    prediction = post.predict(x, num_samples=4)
    assert prediction.log_prob(y).isfinite().all()
    assert torch.allclose(summary(loaded.predict(x, num_samples=4)), summary(prediction), atol=1e-6)
    net.load_state_dict(post.weights(1)[0])


IMAGE_TO_IMAGE = """
import resource, torch, pyrobnn as pb
from torch import nn
net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
x, y = torch.randn(2, 8, 1, 128, 128)
model = pb.BNN(net, likelihood=pb.Gaussian())
post = pb.fit(model, (x, y), pb.Laplace(structure="diag"), pretrained=True)
spread = post.predict(x).epistemic_std
assert spread.shape == y.shape and (spread > 0).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
def test_image_to_image_laplace_stays_under_two_gigabytes():
    # A child inherits its parent's peak, so a small process stands between.
    launch = (
        "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', sys.argv[1]]))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", launch, IMAGE_TO_IMAGE])) < 2 * 2**20
