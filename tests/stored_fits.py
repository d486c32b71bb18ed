"""The fits behind the checkpoint fixtures, which are the same on any machine.

For a new format, `python -m tests.stored_fits FOLDER` stops each fit late and records what it would
have given. Zip that folder. The fits are in float64 and short, so machines agree to rounding error.
"""

import json
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import pyrobnn as pb

X = (torch.arange(90.0).double().reshape(30, 3) * 7 % 17 - 8) / 8
SHORT = pb.MAP(epochs=4, batch_size=8)
SIZES = {"num_samples": 6, "num_chains": 2, "warmup_steps": 2, "steps_per_sample": 4}
FITS = {  # a method, and what is unusual about its model or call
    "sghmc": (pb.SGHMC(step_size=0.01, batch_size=8, schedule="cyclical", **SIZES), ""),
    "px-sghmc": (pb.PXSGHMC(batch_size=8, **SIZES | {"num_chains": 1}), "expanded"),
    "nuts": (pb.NUTS(num_samples=8, num_chains=1, warmup_steps=3, max_tree_depth=2), "pretrained"),
    "early stopping": (pb.MAP(epochs=8, batch_size=8), "valid norm"),
    "swag": (pb.SWAG(num_samples=3, num_snapshots=6, epochs=6, lr=0.01, training=SHORT), ""),
    "diffusion": (pb.LaplaceDiffusion(rank=3, num_samples=8, num_steps=2, training=SHORT), ""),
    "vi": (pb.VI(epochs=40), "valid"),
    "ensemble": (pb.Ensemble(method=SHORT, size=2), "norm"),
    "laplace": (pb.Laplace(training=pb.MAP(epochs=16, optimizer="muon")), "classes"),
}


class Stop(BaseException):
    pass


class Counter(nn.Module):
    passes, limit = 0, None

    def forward(self, x):
        Counter.passes += 1
        if Counter.passes == Counter.limit:
            raise Stop
        return x


def run(name, limit=None, **options):
    """Return the mean of each of the fit's weights, and the forward passes that it took."""
    method, unusual = FITS[name]
    norm = [nn.BatchNorm1d(2), nn.Dropout(0.2)] * ("norm" in unusual)
    hidden = nn.Linear(3, 2), *norm, nn.Tanh(), nn.Linear(2, 2), Counter()
    net = nn.Sequential(*hidden, nn.Linear(2, 1 + (unusual == "classes"))).double()
    for weight in net.parameters():
        weight.data = ((torch.arange(weight.numel()) * 5 % 8 - 4) / 8).double().view_as(weight)
    y, likelihood = X[:, 0].abs(), pb.Gaussian(0.5)
    if unusual == "classes":
        y, likelihood = (X[:, 0] + X[:, 1] ** 2 > 0.25).long(), pb.Categorical()
    model = pb.BNN(
        net, pb.Expanded() if unusual == "expanded" else pb.Isotropic(), likelihood=likelihood
    )
    options |= {"valid": (X[:9] + 0.125, y[:9])} if "valid" in unusual else {}
    Counter.passes, Counter.limit = 0, limit
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.PyroBNNWarning)  # all are too short to be good
        post = pb.fit(model, (X, y), method, pretrained=unusual == "pretrained", **options)
    state = post.start(1)
    return [float(state[key].double().mean()) for key in sorted(state)], Counter.passes


def main(out, loop):
    expected = {}
    for name in FITS:
        expected[name], passes = run(name)
        with mock.patch.object(loop, "is_due", return_value=True), suppress(Stop):
            run(name, int((0.4 if name == "laplace" else 0.8) * passes), checkpoint=out / name)
    (out / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    from pyrobnn.inference.runtime.checkpoints.folder import Loop

    main(Path(sys.argv[1]), Loop)
