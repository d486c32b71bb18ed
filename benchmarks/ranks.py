"""An epoch on two gloo ranks of one thread each, beside the same on one thread."""

import os
import subprocess
import sys

import torch
from timing import best_times, hardware

import pyrobnn as pb


def epoch_seconds():
    torch.manual_seed(0)
    data = torch.randn(8192, 1, 28, 28), torch.randint(10, (8192,))
    model = pb.BNN(pb.WideLeNet(), likelihood=pb.Categorical())

    def fit(epochs):
        return lambda: pb.fit(model, data, pb.MAP(epochs=epochs, batch_size=256), progress=False)

    times = best_times({1: fit(1), 3: fit(3)}, 1)
    return (times[3] - times[1]) / 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    seconds = epoch_seconds()
    if "RANK" not in os.environ:
        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        shared = float(subprocess.check_output([sys.executable, *launch, __file__]))
        print(f"{hardware()}\nOne thread {seconds:.2f} s, two ranks {shared:.2f} s")
        print(f"{seconds / shared:.2f} times as fast")
    elif os.environ["RANK"] == "0":
        print(seconds)
