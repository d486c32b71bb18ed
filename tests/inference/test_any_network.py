"""The contract: every method takes every network, prior and likelihood, or refuses beforehand."""

import copy
import subprocess
import sys

import pytest
import torch

import pyrobnn as pb
from pyrobnn.inference.methods import NAMED_METHODS
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.models.priors import PRIORS
from tests import compatibility
from tests.compatibility import METHODS, PAGE, TABLES
from tests.problems import summary


# The runs are a few steps long.
@pytest.mark.filterwarnings("ignore:A chain hardly moved", "ignore:The members ended as one")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("table", "row"), [(t, row) for t, rows in TABLES.items() for row in rows])
def test_a_cell_fits_predicts_and_reloads_or_is_refused(table, row, method, tmp_path, monkeypatch):
    case = compatibility.case(table, row)
    (x, y), model, refusal = case.data, case.model(method), case.refusal(method)
    if refusal:
        monkeypatch.setattr(type(METHODS[method]), "infer", None)
        with pytest.raises(pb.IncompatibleError) as caught:
            pb.fit(model, case.data, METHODS[method])
        assert str(caught.value) == refusal
        return
    # NUTS would first take a long way to the mode, which MAP's cell covers.
    post = pb.fit(model, case.data, METHODS[method], pretrained=method == "nuts")
    prediction = post.predict(x, num_samples=2)
    assert prediction.log_prob(y).isfinite().all()
    assert summary(prediction).dtype == model.network.dtype

    fresh = copy.deepcopy(case.net)
    for weight in fresh.parameters():
        weight.detach().normal_()
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", fresh, likelihood=case.likelihood)
    torch.testing.assert_close(summary(loaded.predict(x, num_samples=2)), summary(prediction))
    fresh.load_state_dict(loaded.weights(1)[0])
    for name, weight in case.net.named_parameters():
        assert weight.requires_grad or fresh.get_parameter(name).equal(weight)


def test_the_compatibility_page_is_current_and_complete():
    text = PAGE.read_text(encoding="utf-8")
    assert text == compatibility.page(), "Run `python -m tests.compatibility`."
    assert [
        name for name in (*PRIORS, *LIKELIHOODS, *NAMED_METHODS) if f"`{name}" not in text
    ] == []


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
