"""Two workers against one, and time and memory at ten times the rows."""

import argparse
import ctypes
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from timing import best_times, hardware, print_table

import pyrobnn as pb


def workers():
    x, y = torch.randn(2048, 1, 28, 28), torch.randint(10, (2048,))
    model = pb.BNN(pb.LeNet(), likelihood=pb.Categorical())

    def fit(count, draws):
        torch.set_num_threads(count)  # a thread for each worker
        sizes = {"num_samples": draws, "warmup_steps": 0, "steps_per_sample": 25}
        method = pb.SGHMC(num_chains=4, step_size=1e-3, friction=50, **sizes)
        pb.fit(model, (x, y), method, workers=count, progress=False)

    started = time.perf_counter()
    fit(2, 1)
    first = time.perf_counter() - started
    times = best_times({count: partial(fit, count, 12) for count in (1, 2)}, 1, warm_up=False)
    seconds = (f"{taken:.1f} s" for taken in (times[1], times[2]))
    row = *seconds, f"{times[1] / times[2]:.2f}×", f"{first:.1f} s"
    header = ["One worker", "Two", "Gain", "Starting the workers, once"]
    print_table(f"Four LeNet chains of 300 steps; {hardware()}", header, [row])


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measured(run):
    """Return the seconds, and the peak growth in megabytes less the result. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    peak = before = resident()
    running = True

    def watch():
        nonlocal peak
        while running:
            peak = max(peak, resident())
            time.sleep(0.005)

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    result = run()
    seconds, running = time.perf_counter() - started, False
    watcher.join()
    kept = sum(part.nbytes for part in vars(result).values() if isinstance(part, torch.Tensor))
    return seconds, (peak - before - kept) / 2**20


def growth(rows):
    net = pb.MLP(32, 10, hidden=[128, 128])
    model = pb.BNN(net, likelihood=pb.Categorical())
    fit = partial(pb.fit, model, progress=False)
    data = {n: (torch.randn(n, 32), torch.randint(10, (n,))) for n in (rows, 10 * rows)}

    def sampler(steps):
        sizes = {"num_samples": 10, "warmup_steps": 0, "steps_per_sample": steps}
        return pb.SGHMC(num_chains=1, batch_size=128, step_size=1e-4, **sizes)

    laplace = pb.Laplace(structure="kron")
    draws, gaussian = fit(data[rows], sampler(1)), fit(data[rows], laplace, pretrained=True)
    jobs = {
        "An epoch of MAP": lambda x, y: fit((x, y), pb.MAP(epochs=1, batch_size=128)),
        "An epoch of VI": lambda x, y: fit((x, y), pb.VI(epochs=1, batch_size=128)),
        "An epoch of SGHMC": lambda x, y: fit((x, y), sampler(len(y) // 1280)),
        "Kronecker Laplace": lambda x, y: fit((x, y), laplace, pretrained=True),
        "Predicting from 10 draws": lambda x, _: draws.predict(x),
        "Predicting from Laplace": lambda x, _: gaussian.predict(x),
    }
    for name, job in jobs.items():
        job(*data[rows])
        (short, small), (long, large) = (measured(partial(job, *pair)) for pair in data.values())
        yield name, f"{long / short:.1f}×", f"{small:.0f} MB", f"{large:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["workers", "rows"])
    parser.add_argument("--rows", type=int, default=12_800)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if options.only != "workers":
        title = f"32-128-128-10, from {options.rows:,} rows to ten times as many; {hardware()}"
        header = ["", "Time", "Memory beyond data and results", "At ten times"]
        print_table(title, header, growth(options.rows))
    if options.only != "rows":
        workers()


if __name__ == "__main__":
    main()
