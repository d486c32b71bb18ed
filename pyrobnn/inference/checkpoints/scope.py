"""What surrounds a fit that may be long or shared: the ranks' agreement, and its checkpoint."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pyrobnn import ranks
from pyrobnn.errors import IncompatibleError, PyroBNNError, WorkerError
from pyrobnn.inference.checkpoints.folder import Checkpoint
from pyrobnn.inference.checkpoints.identity import identity
from pyrobnn.inference.problem import Problem


@contextmanager
def guarded(
    problem: Problem, method: object, path: str | os.PathLike[str] | None
) -> Iterator[Problem]:
    """Yield the problem with its checkpoint, once all ranks are known to have the same one.

    Workers get a temporary checkpoint if none is named. It is how their draws survive Ctrl-C, and
    it stays if one of them dies.
    """
    if path is None and problem.workers == 1 and ranks.count() == 1:
        yield problem
        return
    own, device = identity(problem, method), problem.model.network.device
    everyone = ranks.gathered(own | {"workers": str(problem.workers)})  # they set how jobs are cut
    for rank, other in enumerate(everyone):
        if changed := [part for part in other if other[part] != everyone[0][part]]:
            raise IncompatibleError(
                f"Rank {rank} was given another fit than rank 0; what differs: "
                f"{', '.join(changed)}. Every rank needs all the data and the same settings. For "
                f"separate fits, pass distributed=False."
            )
    if path is not None:
        yield replace(problem, checkpoint=Checkpoint.open(path, own, device))
    elif ranks.count() > 1:
        yield problem
    else:
        with _temporary() as folder:
            yield replace(problem, checkpoint=Checkpoint.open(folder, own, device))


@contextmanager
def _temporary() -> Iterator[Path]:
    folder, keep = Path(tempfile.mkdtemp(prefix="pyrobnn-checkpoint-")), False
    try:
        yield folder
    except Exception as error:
        curable = isinstance(error, WorkerError) or not isinstance(error, PyroBNNError)
        if keep := curable and any(_holds_work(file.name) for file in folder.iterdir()):
            error.add_note(f"The work so far is kept. To go on, pass checkpoint={str(folder)!r}.")
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _holds_work(name: str) -> bool:
    return not name.startswith((".", "fit.", "choice-")) and "held-out-" not in name
