"""Independent jobs, such as chains and ensemble members, over processes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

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

    dtype, threads = torch.get_default_dtype(), _threads(workers)
    calls = (joblib.delayed(_in_worker)(job, dtype, threads) for job in jobs)
    return pool(workers)(calls)


def pool(workers: int, **options: Any) -> Any:
    """Return a `joblib.Parallel` whose workers share out this process's threads.

    Left alone, joblib shares out all the machine's cores, whatever OMP_NUM_THREADS says, and on a
    busy machine the workers' threads then spend their time waiting for each other.
    """
    import joblib

    with joblib.parallel_config("loky", inner_max_num_threads=_threads(workers)):
        return joblib.Parallel(workers, max_nbytes=None, **options)


def _threads(workers: int) -> int:
    return max(1, torch.get_num_threads() // workers)


def _in_worker(job: Callable[[], T], dtype: torch.dtype, threads: int) -> T:
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    with pyro.validation_enabled(False):
        return job()
