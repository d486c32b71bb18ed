"""Timing and tables for the benchmarks. Contenders take turns, so that drift hits all alike."""

import itertools
import os
import platform
import time
from pathlib import Path

import torch

# On a busy machine, PYROBNN_BENCH_CLOCK=cpu with one thread gives steadier, if kinder, figures.
_clock = time.process_time if os.environ.get("PYROBNN_BENCH_CLOCK") == "cpu" else time.perf_counter


def best_times(contenders, repeats=3, warm_up=True):
    """Return each contender's fastest time in seconds, not counting a warm-up call."""
    times = {name: [] for name in contenders}
    for _ in range(repeats + warm_up):
        for name, run in contenders.items():
            start = _clock()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(_clock() - start)
    return {name: min(taken[warm_up:]) for name, taken in times.items()}


def hardware(device="cpu"):
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in itertools.chain((header, ["---"] * len(header)), rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
