"""The cost of PAC-Bayes scale tuning, and the memory of a learned prior on a very large layer.

PYROBNN_DATA=DIR python benchmarks/learned_priors.py
"""

import argparse
import resource
import sys
import time

import torch
from timing import best_times, hardware, print_table
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.laplace.expansion import Tuned, expand
from pyrobnn.inference.laplace.pac_bayes import Objective, scale_curvature
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.posterior.forms.gaussian import Predictive
from pyrobnn.posterior.latents import prior_precision
from pyrobnn.study.datasets.named import data_folder, named_images


def tuning_against_an_epoch(rows):
    """Time the whole search, from a curvature that is known but not yet decomposed."""
    mnist = named_images("mnist", data_folder(None))
    x, y = mnist.x[:rows] / 255, mnist.y[:rows]
    net = pb.LeNet()
    optimizer = torch.optim.Adam(net.parameters())

    def epoch():
        for inputs, labels in zip(x.split(128), y.split(128), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()

    training = best_times({"epoch": epoch}, repeats=1, warm_up=False)["epoch"]
    table = []
    for label, prior in (("given", pb.centered_prior(net, 0.03)), ("tuned too", pb.Isotropic())):
        model = pb.BNN(net, prior, likelihood=pb.Categorical())
        options = {"structure": "kron", "rank": None, "mc_samples": 1, "batch_size": 1024}
        expansion = expand(model, model.rows((x, y)), {}, generator=None, **options)

        def tune(model=model, expansion=expansion):
            vars(expansion.curvature).pop("bases", None)
            tuning, start = Tuning(model, expansion, (), "layer", 1), Tuned(prior_precision(model))
            objective = Objective("catoni", rows)
            scale_curvature(objective, tuning, start, Predictive(), "curvature_scaling")

        seconds = best_times({"tune": tune}, repeats=2)["tune"]
        table.append([label, f"{seconds:.3f}", f"{training:.2f}", f"{seconds / training:.3f}"])
    header = ["Prior scales", "Tuning, s", "One epoch, s", "Epochs"]
    print_table(f"Scale tuning for LeNet on {rows:,} MNIST rows", header, table)


def large_block(channels):
    """A 3 × 3 convolution with as many inputs as outputs, as in ResNet18's last stage."""
    net = nn.Sequential(nn.Conv2d(channels, channels, 3), nn.Flatten())
    data = torch.randn(256, channels, 3, 3), torch.randint(channels, (256,))
    model = pb.BNN(net, pb.Isotropic(0.02), likelihood=pb.Categorical())
    table, results = [], {}
    steps = {
        "fit": lambda: pb.fit(
            model, data, pb.Laplace(structure="kron", mc_samples=1), pretrained=True, progress=False
        ),
        "as_prior": lambda: results["fit"].as_prior()["0.weight"],
        "The posterior's KL": lambda: results["fit"].kl_divergence(),
        "The KL from isotropic to learned": lambda: pb.MatrixNormal(
            torch.zeros_like(results["as_prior"].mean), 0.02
        ).kl_divergence(results["as_prior"]),
    }
    for name, step in steps.items():
        started = time.perf_counter()
        results[name] = step()
        table.append([name, f"{time.perf_counter() - started:.1f}", f"{peak_gb():.2f}"])
    header = ["Step", "Seconds", "Peak of the process so far, GB"]
    print_table(f"A {channels} × {9 * channels + 1} block", header, table)


def peak_gb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--channels", type=int, default=512)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(hardware())
    large_block(arguments.channels)
    tuning_against_an_epoch(arguments.rows)
