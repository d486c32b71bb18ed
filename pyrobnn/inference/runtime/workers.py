"""Independent jobs, such as chains and ensemble members, over processes and ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyro
import torch

from pyrobnn import distributed
from pyrobnn.errors import WorkerError

T = TypeVar("T")


def run_jobs(
    jobs: Sequence[Callable[[], T]], workers: int, device: torch.device | None = None
) -> list[T]:
    """Return the results of `finishing`, in the order of the jobs."""
    results = dict(finishing(jobs, workers, device))
    return [results[at] for at in range(len(jobs))]


def finishing(
    jobs: Sequence[Callable[[], T]], workers: int, device: torch.device | None = None
) -> Iterator[tuple[int, T]]:
    """Run jobs that seed themselves, and yield each one's number and result once it is known.

    Under `torchrun` the ranks take jobs in turn, and every rank gets every result, with GPU tensors
    on `device`. A job that fails, or a process that dies, raises an error in all who wait for it.
    """
    if distributed.world_size() == 1:
        yield from _locally(dict(enumerate(jobs)), workers)
        return
    share = {
        at: job
        for at, job in enumerate(jobs)
        if at % distributed.world_size() == distributed.rank()
    }
    outcome: list[tuple[int, T]] | Exception
    try:
        outcome = list(_locally(share, workers))
    except Exception as error:  # the others must hear of it, or they would wait for ever
        outcome = error
    outcomes = distributed.all_gather(outcome, device)
    for rank, reply in enumerate(outcomes):
        if isinstance(reply, Exception):
            reply.add_note(f"This happened on rank {rank}.")
            raise reply
        yield from reply


def processes(workers: int) -> int:
    """Return how many processes share some jobs, over all ranks."""
    return workers * distributed.world_size()


def _locally(jobs: dict[int, Callable[[], T]], workers: int) -> Iterator[tuple[int, T]]:
    workers = min(workers, len(jobs))
    if workers <= 1:
        for at, job in jobs.items():
            with distributed.sharing(False):
                result = job()
            yield at, result
        return
    import joblib
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    # Left alone, joblib shares out all the machine's cores, whatever OMP_NUM_THREADS says, and on
    # a busy machine the workers' threads then spend their time waiting for each other.
    dtype, threads = torch.get_default_dtype(), max(1, torch.get_num_threads() // workers)
    with joblib.parallel_config("loky", inner_max_num_threads=threads):
        pool = joblib.Parallel(
            workers, max_nbytes=None, batch_size=1, return_as="generator_unordered"
        )
    try:
        yield from pool(joblib.delayed(_in_worker)(*item, dtype, threads) for item in jobs.items())
    except TerminatedWorkerError as error:
        raise WorkerError(
            "A worker process died, most often for lack of memory. Free some, or use fewer "
            "workers, which redoes any walks and any chains that ran vectorised."
        ) from error


def _in_worker(at: int, job: Callable[[], Any], dtype: torch.dtype, threads: int) -> Any:
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    with pyro.validation_enabled(False), torch.no_grad(), distributed.sharing(False):
        return at, job()
