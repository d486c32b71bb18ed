"""What surrounds a fit that may be long or shared: the ranks' agreement, and its checkpoint."""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pyrobnn import distributed, seeds
from pyrobnn.data.inputs.arguments import named_parts
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError, PyroBNNError, WorkerError
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.checkpoints.folder import Checkpoint
from pyrobnn.network import scaling
from pyrobnn.posterior import MixturePosterior, Posterior
from pyrobnn.posterior.io.architecture import describe
from pyrobnn.tensor_files import checksum

_DEPTH = 8


@contextmanager
def checkpointed(
    problem: Problem, method: object, path: str | os.PathLike[str] | None
) -> Iterator[Problem]:
    """Yield the problem with its checkpoint, once all ranks are known to have the same one.

    Workers get a temporary checkpoint if none is named. It is how their draws survive Ctrl-C, and
    it stays if one of them dies.
    """
    if path is None and problem.workers == 1 and distributed.world_size() == 1:
        yield problem
        return
    hashes, device = identity(problem, method), problem.model.network.device
    # The number of workers sets how jobs are cut, so the ranks must agree on that too.
    everyone = distributed.all_gather(hashes | {"workers": str(problem.workers)})
    for rank, other in enumerate(everyone):
        if changed := [part for part in other if other[part] != everyone[0][part]]:
            raise IncompatibleError(
                f"Rank {rank} was given another fit than rank 0; what differs: "
                f"{', '.join(changed)}. Every rank needs all the data and the same settings. For "
                f"separate fits, pass distributed=False."
            )
    if path is not None:
        yield replace(problem, checkpoint=Checkpoint.open(path, hashes, device))
    elif distributed.world_size() > 1:
        yield problem
    else:
        with _temporary() as folder:
            yield replace(problem, checkpoint=Checkpoint.open(folder, hashes, device))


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


def identity(problem: Problem, method: object) -> dict[str, str]:
    """Return a hash for each part of a fit that bears on its result.

    A checkpoint holds them, so that it never serves another fit. Code cannot be seen.
    """
    model, module = problem.model, problem.model.network.module
    parts = {
        "network": [(name, type(layer).__name__) for name, layer in module.named_modules()],
        "layer settings": _settings(module),
        "starting weights": {**dict(module.named_parameters()), **dict(module.named_buffers())},
        "units": sorted(scaling.among(dict(module.named_buffers()))),
        "priors": [(block.name, prior) for block, prior in model.plan.items()],
        "likelihood": model.likelihood,
        "data": _rows(problem.rows),
        "valid": None if problem.valid is None else _rows(problem.valid),
        "method": method,
        "seed": int(problem.seed),
        "pretrained": problem.pretrained,
        "init": None if problem.init is None else _posterior(problem.init),
        "device": model.network.device.type,
    }
    texts = {name: json.dumps(_plain(part, _DEPTH)) for name, part in parts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def _settings(module: nn.Module) -> Any:
    """Return the strides, dropout rates and the like of torch's own layers."""
    rates = [vars(layer).get(key) for layer in module.modules() for key in ("p", "dropout")]
    return describe(module)["layers"], [rate for rate in rates if isinstance(rate, float)]


def _rows(rows: Rows) -> Any:
    if rows.in_memory:
        x, y = rows.tensors()
        return named_parts(x), y, rows.batch_size
    with seeds.seeded(0, "identity"):  # augmentation must not use up the fit's random numbers
        batches = rows.batches(rows.pass_size())
        return [_plain((named_parts(x), y), _DEPTH) for x, y in batches], rows.batch_size


def _posterior(posterior: Posterior) -> Any:
    if isinstance(posterior, MixturePosterior):
        return [_posterior(member) for member in posterior.members]
    return posterior.start(0), posterior.start(1)


def _plain(value: Any, depth: int) -> Any:
    """Describe a value as JSON. Fields at their defaults are left out, so new ones can come."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return checksum(f"{tuple(value.shape)} {value.dtype}", {"": value})
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, functools.partial):
        return _plain((value.func, value.args, value.keywords), depth - 1)
    if hasattr(value, "__qualname__") or depth <= 0:
        return getattr(value, "__qualname__", type(value).__name__)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {
            f.name: _plain(getattr(value, f.name), depth - 1) for f in dataclasses.fields(value)
        }
        defaults = {f.name: _plain(f.default, depth - 1) for f in dataclasses.fields(value)}
        given = {name: field for name, field in fields.items() if field != defaults[name]}
        return [type(value).__name__, given]
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return [type(value).__name__, _plain(public, depth - 1)]
