"""GGN products beside curvlinops, and ten diffusion samples of LeNet in training epochs."""

import argparse
import copy
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from timing import best_times, hardware, print_table
from torch import nn

import pyrobnn as pb
from pyrobnn.curvature import GGN, Linearization, SoftmaxHessian
from pyrobnn.network import Network, find_blocks
from pyrobnn.study.datasets import Data, load_split

PRODUCT_ROWS, BATCH_SIZES = 1024, (128, 256, 1024)


def epoch(net, optimizer, x, y):
    for rows in torch.randperm(len(y), device=y.device).split(128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()


def products(net, x, y, count):
    """Time `count` products in one call. curvlinops gets the best of three batch sizes."""
    from curvlinops import GGNLinearOperator

    network = Network(net)
    lin = Linearization(network, network.weights, find_blocks(net))
    ours = GGN(lin, lambda: [x], SoftmaxHessian(-1))
    loss, vectors = nn.CrossEntropyLoss(reduction="sum"), torch.randn(count, len(lin.mode)).to(x)
    peers = {
        size: GGNLinearOperator(
            net,
            loss,
            list(net.parameters()),
            list(zip(x.split(size), y.split(size), strict=True)),
            check_deterministic=False,
        )
        for size in BATCH_SIZES
    }
    columns = vectors.T.contiguous()
    expected = (peers[BATCH_SIZES[0]] @ columns).T
    error = (ours.multiply(vectors) - expected).norm() / expected.norm()
    assert error < 1e-2, f"the two products differ by {error:.2g}"

    contenders = {size: lambda peer=peer: peer @ columns for size, peer in peers.items()}
    contenders["ours"] = lambda: ours.multiply(vectors)
    contenders["forward"] = torch.no_grad()(lambda: [net(part) for part in x.split(256)])
    times = best_times(contenders, repeats=3 if count == 1 else 1)
    own, peer = times["ours"], min(times[size] for size in peers)
    passes = [f"{taken / count / times['forward']:.2f}" for taken in (own, peer)]
    return count, *passes, f"{peer / own:.1f}×"


def mnist(device):
    return tuple(part.to(device) for part in load_split(Data(source="mnist"), 0, None).train)


def samples(state, device, threads):
    """Time a whole `fit` in a process of its own, whose peak memory includes torch and the data."""
    torch.set_num_threads(threads)
    net, data = pb.LeNet().to(device), mnist(device)
    net.load_state_dict(state)
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Categorical())
    method = pb.LaplaceDiffusion(num_samples=10)
    fit = partial(pb.fit, model, data, method, pretrained=True, progress=False)
    seconds = best_times({"fit": fit}, repeats=1, warm_up=device != "cpu")["fit"]
    if device != "cpu":
        return seconds, torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    (x, y), net = mnist(device), pb.LeNet().to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
    one_epoch = best_times({"epoch": lambda: epoch(net, optimizer, x, y)}, repeats=1)["epoch"]
    state = copy.deepcopy(net).cpu().state_dict()

    # This goes first, since a new process starts from the peak memory of its parent.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        seconds, peak = pool.submit(samples, state, device, torch.get_num_threads()).result()
    title = f"Ten LeNet samples, {len(y):,} images ({hardware(device)})"
    row = [f"{one_epoch:.1f} s", f"{seconds:.1f} s", f"{seconds / one_epoch:.1f}"]
    header = ["One epoch", "The fit", "Epochs", "Peak memory"]
    print_table(title, header, [[*row, f"{peak / 1e9:.2f} GB"]])

    rows = [products(net.eval(), x[:PRODUCT_ROWS], y[:PRODUCT_ROWS], count) for count in (1, 8, 32)]
    title = f"A GGN product on LeNet, in forward passes a vector ({hardware(device)})"
    print_table(title, ["Vectors at once", "pyrobnn", "curvlinops", "Speed-up"], rows)


if __name__ == "__main__":
    main()
