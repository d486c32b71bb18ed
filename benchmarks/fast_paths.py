"""What each fast path saves: a job that uses it, timed with the path switched off and on."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from samplers import Opaque, data, mlp
from timing import best_times, hardware, print_table
from torch import nn
from torch.optim.adam import adam

import pyrobnn as pb
from pyrobnn.curvature.autodiff import patches, pooling
from pyrobnn.inference.targets import dense, density, direct
from pyrobnn.inference.training import rules
from pyrobnn.network import replica

SGHMC = pb.SGHMC(num_samples=5, num_chains=1, warmup_steps=0, steps_per_sample=100, step_size=1e-4)


def job(net, method, prior=None, likelihood=None, shape=(8,), rows=256):
    x, y = (part[:rows] for part in data(shape, "cpu"))
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood or pb.Categorical())
    pretrained = isinstance(method, pb.Laplace)
    return lambda: pb.fit(model, (x, y), method, pretrained=pretrained, progress=False)


def public_adam(parameters, gradient, mean, square, step, lr, betas):
    tensors = [parameters], [gradient], [mean], [square], [], [torch.tensor(step - 1.0)]
    plain = {"eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}
    adam(*tensors, fused=True, lr=lr, beta1=betas[0], beta2=betas[1], **plain)


def paths():
    """Yield each path's name, a job, and a patch that switches the path off."""
    small, lenet = mlp(8, 50, 50, 10), pb.LeNet()
    no_stack = mock.patch.object(direct, "dense_layers", return_value=None)
    yield "Dense layers without autograd", job(small, SGHMC), no_stack
    yield (
        "The same for four chains under Expanded",
        job(small, replace(SGHMC, num_chains=4), pb.Expanded()),
        no_stack,
    )
    relu = dense._Activation(torch.relu_, lambda slope, _, after: slope.mul_(after > 0))
    public_relu = mock.patch.dict(dense._ACTIVATIONS, {nn.ReLU: relu})
    yield "torch's backward kernels", job(small, SGHMC), public_relu
    for likelihood in (pb.Gaussian(), pb.StudentT(), pb.Poisson(), pb.Heteroscedastic()):
        net = mlp(8, 50, 1 + isinstance(likelihood, pb.Heteroscedastic))
        by_autograd = mock.patch.object(type(likelihood), "gradient", pb.Likelihood.gradient)
        name = f"{type(likelihood).__name__}'s gradient by hand"
        yield name, job(net, pb.MAP(epochs=500), likelihood=likelihood), by_autograd
    unfused = mock.patch.object(rules, "adam_step", public_adam)
    yield (
        "Adam's kernel, called directly",
        job(mlp(8, 50, 10), pb.MAP(epochs=500), rows=32),
        unfused,
    )
    no_mixtures = mock.patch.object(density, "NormalMixture", type(None))
    yield (
        "ScaleMixture's gradient by hand",
        job(small, pb.VI(epochs=500), pb.ScaleMixture()),
        no_mixtures,
    )
    wide, singular = Opaque(mlp(784, 1200, 10)), pb.VI(guide="singular", epochs=50)
    multiplied = mock.patch.object(replica, "takes_factors", return_value=False)
    yield (
        "Layers that run through their factors",
        job(wide, singular, pb.LowRank(10), shape=(784,)),
        multiplied,
    )
    kron = job(lenet, pb.Laplace(structure="kron"), pb.Isotropic(1.0), shape=(1, 28, 28), rows=4096)
    yield (
        "Gram matrices without patches",
        kron,
        mock.patch.object(patches.Patches, "favours_gram", return_value=False),
    )
    yield (
        "Pooling with channels last",
        kron,
        mock.patch.object(pooling, "_suits", return_value=False),
    )


def under(patch, run):
    with patch:
        run()


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = []
    for name, run, patch in paths():
        switches = {"on": nullcontext(), "off": patch}
        times = best_times(
            {key: partial(under, one, run) for key, one in switches.items()}, repeats=4
        )
        rows.append((name, f"{times['off'] / times['on']:.2f}"))
    print_table(
        f"Time with a fast path off, over that with it ({hardware()})", ["Path", "Ratio"], rows
    )


if __name__ == "__main__":
    main()
