"""Independent jobs, such as chains and ensemble members, over processes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import pyro
import torch

T = TypeVar("T")


def run_jobs(jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """Run jobs that seed themselves, here or in `workers` processes; keep their order.

    A worker that dies raises an error here rather than leaving the caller waiting.
    """
    workers = min(workers, len(jobs))
    if workers <= 1:
        return [job() for job in jobs]
    import joblib

    dtype, threads = torch.get_default_dtype(), max(1, torch.get_num_threads() // workers)
    calls = (joblib.delayed(_in_worker)(job, dtype, threads) for job in jobs)
    return joblib.Parallel(n_jobs=workers, max_nbytes=None)(calls)


def _in_worker(job: Callable[[], T], dtype: torch.dtype, threads: int) -> T:
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    with pyro.validation_enabled(False):
        return job()
