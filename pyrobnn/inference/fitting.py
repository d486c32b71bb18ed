"""The one entry point to inference."""

import numbers
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import pyro
import torch

from pyrobnn import seeds
from pyrobnn.data.rows.sources import collected
from pyrobnn.data.tables.preprocessing import Preprocessing, raw_pair
from pyrobnn.distributed import local_device, rank, sharing, world_size
from pyrobnn.errors import IncompatibleError, SettingError, warn
from pyrobnn.inference.auto.choice import choose
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.inference.method import Method
from pyrobnn.inference.preparation import annotations, table_rows
from pyrobnn.inference.preparation.binding import bind_data
from pyrobnn.inference.preparation.format1 import format1_preprocessing, is_format1
from pyrobnn.inference.preparation.pyro_models import adopt
from pyrobnn.inference.preparation.standardizing import for_methods, in_raw_units
from pyrobnn.inference.prior_sources import prior_start
from pyrobnn.inference.problem import Problem, target_shape_of, with_state_of
from pyrobnn.inference.provenance import check_encoding, trace_provenance
from pyrobnn.inference.resuming import checkpointed
from pyrobnn.inference.training.stages import run
from pyrobnn.models import BNN, NextToken
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.network.switches import check_device
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, Positive, check

_ONE_AT_A_TIME = threading.RLock()  # a fit seeds the global random streams


def fit(
    model: BNN | Callable[..., Any],
    data: Any,
    method: Method | None = None,
    *,
    seed: int = 0,
    pretrained: bool = False,
    init: Posterior | None = None,
    valid: Any = None,
    sample_weight: Any = None,
    device: torch.device | str | None = None,
    workers: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    preprocessing: Preprocessing | None = None,
    time_budget: float | None = None,
    on_interrupt: str = "return",
    distributed: bool = True,
) -> Posterior:
    """Infer a posterior. The model, Pyro's store and the global random state stay as they were.

    Args:
        model: A `BNN`, or any Pyro model that is called as `model(*x, y=y)` and observes `y` at
            one site, with the rows along its first axis.
        data: `(x, y)` as tensors or arrays, a `Dataset` or a `DataLoader`. `x` may be a tuple of
            positional inputs or a dict of keyword inputs.
        method: Such as `Laplace()` or `SGHMC()`. Left out, one is picked and announced.
        seed: The same seed gives the same posterior, at the same thread and worker count.
        pretrained: Take the network's weights as the mode: nothing is optimised from scratch.
        init: Start from another posterior of the same network.
        valid: Held-out rows, for MAP's early stopping and for tuning Laplace.
        sample_weight: How many times each row of `data` counts, as if it were repeated.
        device: Where to compute. Left out, it is where the network is.
        workers: Processes to spread chains, walks and ensemble members over.
        checkpoint: A folder to keep the progress in. The same call goes on from there, to the
            result that it would have had anyway.
        progress: Show a bar, if standard error is a terminal.
        preprocessing: Takes `data` and `valid` as raw table columns. The posterior keeps it, and
            so predicts from raw columns in the target's units.
        time_budget: Roughly how many seconds the method that is picked should take. It is sized
            from a few timed steps, so its settings then vary from run to run. Chains go on until
            they converge or the time is spent, also those of a `Sampler` that is given.
        on_interrupt: On Ctrl-C, "return" gives the draws or members so far with a warning, if there
            are any, and "raise" lets the `KeyboardInterrupt` through.
        distributed: Under `torchrun`, share the work between the ranks, which must all make this
            call. With `False`, each rank fits on its own.

    Raises:
        DataError: If a row is unusable or the shapes do not match, before any training.
        IncompatibleError: If the method cannot treat the model, before any training.
        DivergenceError: If a chain or an optimiser blows up.
        FormatError: If `checkpoint` is damaged, or belongs to another fit.
        WorkerError: If another process that shared the work died.
    """
    started = time.perf_counter()
    _check_arguments(model, method, seed, pretrained, init, workers)
    check("time_budget", time_budget, Positive | None)
    if time_budget is not None and method is not None:
        if not isinstance(method, Sampler):
            raise SettingError(
                "time_budget sizes the method that fit picks, or lets a sampler such as MCLMC() go "
                "on; leave method out."
            )
        method = replace(method, time_budget=time_budget)
    check("on_interrupt", on_interrupt, Literal["return", "raise"])
    data, valid = collected(data), collected(valid)
    data, marks = annotations.separate(model, data, preprocessing, sample_weight)
    valid, valid_marks = annotations.separate(model, valid, preprocessing)
    declared = getattr(model, "likelihood", None)
    if isinstance(model, BNN):
        model = model.on_device(local_device(device)).replace(likelihood=model.likelihood.plain)
    else:
        with _fitting(seed, distributed):
            model = adopt(model, data, preprocessing, local_device(device))
    if preprocessing is not None and (preprocessing.classes is None) != (
        model.likelihood.task == "regression"
    ):
        raise IncompatibleError(f"The preprocessing was not learned for {model.likelihood.task}.")
    check_encoding(model, preprocessing)
    check_device(model.network.device)
    if preprocessing and marks.bounds is not None and (marks.bounds[:, 1] <= 0).any():
        preprocessing = replace(preprocessing, warp=None)  # true values may be negative
    model, preprocessing = table_rows.in_network_units(
        model, preprocessing, pretrained, data, valid
    )

    with _fitting(seed, distributed, model.network.device):
        current = not is_format1(checkpoint)
        if preprocessing is not None and not current:
            preprocessing = format1_preprocessing(preprocessing, *raw_pair(data))
        given, rows, valid_rows, probe, digest, checked = bind_data(
            model,
            data,
            valid,
            preprocessing,
            pretrained=pretrained,
            init=init,
            standardize=current,
            exact=method is None or not method.single.is_point_estimate,
        )
        model = given
        if init is not None:
            model = with_state_of(model, init, 0)
        elif not pretrained and (start := prior_start(model)):
            model = model.with_weights(start)
        problem = Problem(
            model=for_methods(model),
            rows=rows,
            valid=valid_rows,
            probe=probe,
            target_shape=target_shape_of(model, probe, rows),
            seed=seed,
            pretrained=pretrained,
            points_trained=pretrained,
            init=init,
            workers=workers,
            label=None,
            keeps_partial=on_interrupt == "return" and world_size() == 1,
            is_format1=not current,
        )
        if method is not None:
            method.check(model)
        table = preprocessing if current else None
        problem, prepared, table_notes, early, (marks, valid_marks) = table_rows.prepare(
            problem, table, (data, marks), (valid, valid_marks)
        )
        preprocessing = prepared or preprocessing
        problem = annotations.attach(problem, given, preprocessing, marks, valid_marks)
        for message in early:
            warn(message)
        with checkpointed(problem, method or time_budget, checkpoint) as problem:
            posterior, notes = _run(problem, method, time_budget, progress)
        annotations.detach(posterior, declared, marks)
        table_rows.settle(posterior, preprocessing, data)
        in_raw_units(posterior, given, problem)
        seen = [rows] if valid_rows is None else [rows, valid_rows]
        behind = trace_provenance(given, posterior, seen, pretrained=pretrained, init=init)
        for part in (posterior, *getattr(posterior, "members", ())):
            part.model.provenance = behind
            if given.only_head_is_random(probe) and not isinstance(given.likelihood, NextToken):
                part.record = replace(part.record, head=probe.head)
            if isinstance(part.model, PyroModel):
                part.model.program.transient.clear()

    record = posterior.record
    late = record.warnings
    for message in late:
        warn(message)
    posterior.record = replace(
        record,
        seed=int(seed),
        num_data=len(rows),
        num_parameters=posterior.count_parameters(),
        data_digest=digest,
        seconds=time.perf_counter() - started,
        notes=(*notes, *table_notes, *checked, *record.notes),
        warnings=(*early, *late),
    )
    return posterior


@contextmanager
def _fitting(seed: int, distributed: bool, device: torch.device | None = None) -> Iterator[None]:
    with (
        _ONE_AT_A_TIME,
        torch.autocast("cpu" if device is None else device.type, enabled=False),
        sharing(distributed),
        seeds.seeded(seed, "fit"),
        pyro.validation_enabled(False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _run(
    problem: Problem, method: Method | None, time_budget: float | None, progress: bool
) -> tuple[Posterior, list[str]]:
    """Run the method, or the one chosen; also return the notes that arise here."""
    notes, speaks = [], progress and not rank()
    if method is None:
        method, sentence = choose(problem, time_budget)
        notes.append(sentence)
        if speaks:
            print(sentence, file=sys.stderr)
        method.check(problem.model)
    if problem.valid is not None and not method.uses_valid:
        notes.append(f"{type(method).__name__} tunes nothing on valid=.")
    return run(method, replace(problem, label=type(method).__name__ if speaks else None)), notes


def _check_arguments(
    model: object, method: object, seed: object, pretrained: bool, init: object, workers: object
) -> None:
    if isinstance(model, PyroModel):
        raise SettingError("fit takes the Pyro model itself, and not a posterior's copy of it.")
    if not isinstance(model, BNN) and (not callable(model) or isinstance(model, RandomNetwork)):
        raise SettingError(
            f"fit needs a BNN or a Pyro model, not a {type(model).__name__}: "
            f"BNN(net, likelihood=Gaussian())."
        )
    if pretrained and not isinstance(model, BNN):
        raise IncompatibleError(
            "pretrained=True is for a BNN. In a Pyro model, give trained layers the prior Frozen()."
        )
    if method is not None and not isinstance(method, Method):
        raise SettingError(
            f"method must be like Laplace() or SGHMC(), with the call; got {method!r}."
        )
    if not isinstance(seed, numbers.Integral):
        raise SettingError(f"seed must be a whole number, not {seed!r}.")
    if init is not None and not isinstance(init, Posterior):
        raise SettingError(f"init must be a posterior, not a {type(init).__name__}.")
    if init is not None and pretrained:
        raise SettingError("pretrained=True and init= both say where to start; give one.")
    check("workers", workers, Count)
