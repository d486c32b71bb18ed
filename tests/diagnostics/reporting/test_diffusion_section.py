import json

import pytest
import torch
from torch import nn

import pyrobnn as pb


@pytest.fixture(scope="module")
def fitted():
    """Three of four weights have eigenvalues 9, 4 and 1, and the last is in the kernel."""
    data = torch.tensor([3.0, 2.0, 1.0, 0.0]).diag(), torch.arange(4.0)
    model = pb.BNN(nn.Linear(4, 1, bias=False), pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
    method = pb.LaplaceDiffusion(rank=2, num_samples=5, num_steps=3)
    return pb.fit(model, data, method, pretrained=True), (data[0] + 1, data[1])


def test_the_report_gives_the_kernel_share_and_the_linear_drift(fitted, tmp_path):
    post, data = fitted
    page = pb.diagnostics.report({"walks": post}, data, tmp_path / "page.html").path.read_text()
    assert f"{1 / (1 + 1 / 10 + 1 / 5 + 1 / 2):.2%}" in page
    assert f"{(9 / 10 + 4 / 5) / 8:.2f}" in page
    assert "The spectrum of walks" in page and "The drift along the walks of walks" in page


def test_arviz_gets_each_walks_drift_and_the_spectrum(fitted):
    post, data = fitted
    exported = pb.diagnostics.to_arviz(post, data)
    path = exported.sample_stats["drift_by_step"].values
    assert path.shape == (1, 100, 3) and (path[..., -1] == exported.sample_stats["drift"]).all()
    assert (path[0, 5:10] == post.sample_stats["drift_by_step"][0].numpy()).all()
    assert json.loads(exported.posterior.attrs["pyrobnn"])["learned"]["spectrum"] == [9, 4, 1]
