"""The one entry point to inference."""

import numbers
import os
import sys
import time
from dataclasses import replace
from typing import Any

import pyro
import torch

from pyrobnn import ranks, seeds
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.errors import IncompatibleError, SettingError, warn
from pyrobnn.inference import checks
from pyrobnn.inference.checkpoints.scope import guarded
from pyrobnn.inference.choice import choose
from pyrobnn.inference.inheriting import prior_start
from pyrobnn.inference.methods import Method
from pyrobnn.inference.problem import Problem, target_shape_of, with_state_of
from pyrobnn.inference.provenance import trace_provenance
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import preprocess
from pyrobnn.posterior.size import count_parameters
from pyrobnn.settings import check_choice, check_count, check_positive


def fit(
    model: BNN,
    data: Any,
    method: Method | None = None,
    *,
    seed: int = 0,
    pretrained: bool = False,
    init: Posterior | None = None,
    valid: Any = None,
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
        model: A `BNN`.
        data: `(x, y)` as tensors or arrays, a `Dataset` or a `DataLoader`. `x` may be a tuple of
            positional inputs or a dict of keyword inputs.
        method: Such as `Laplace()` or `SGHMC()`. Left out, one is picked and announced.
        seed: The same seed gives the same posterior, at the same thread and worker count.
        pretrained: Take the network's weights as the mode: nothing is optimised from scratch.
        init: Start from another posterior of the same network.
        valid: Held-out rows, for MAP's early stopping and for tuning Laplace.
        device: Where to compute. Left out, it is where the network is.
        workers: Processes to spread chains, walks and ensemble members over.
        checkpoint: A folder to keep the progress in. The same call goes on from there, to the
            result that it would have had anyway.
        progress: Show a bar, if standard error is a terminal.
        preprocessing: Takes `data` and `valid` as raw table columns. The posterior keeps it, and
            so predicts from raw columns in the target's units.
        time_budget: Roughly how many seconds the method that is picked should take. It is sized
            from a few timed steps, so its settings then vary from run to run.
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
    if time_budget is not None:
        check_positive("time_budget", time_budget)
        if method is not None:
            raise SettingError("time_budget sizes the method that fit picks; leave method out.")
    check_choice("on_interrupt", on_interrupt, ("return", "raise"))
    if preprocessing is not None and (preprocessing.classes is None) != (
        model.likelihood.task == "regression"
    ):
        raise IncompatibleError(f"The preprocessing was not learned for {model.likelihood.task}.")
    model = model.on_device(ranks.own_device(device))
    model, preprocessing = checks.in_network_units(model, preprocessing)

    with (
        ranks.sharing(distributed),
        seeds.seeded(seed, "fit"),
        pyro.validation_enabled(False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        if ranks.count() > 1:  # a script rarely seeds the network that each rank builds
            state = model.network.state_dict({})
            model = model.with_weights(ranks.from_rank(0, state, model.network.device))
        rows = model.rows(preprocess(data, preprocessing))
        model, found, digest = checks.bind(model, rows)
        valid_rows = None if valid is None else model.rows(preprocess(valid, preprocessing))
        if valid_rows is not None:
            checks.check_valid(model, valid_rows)
        if pretrained or init is not None:
            model = model.for_trained()
        given = model
        if init is not None:
            model = with_state_of(model, init, 0)
        elif not pretrained and (start := prior_start(model)):
            model = model.with_weights(start)
        problem = Problem(
            model=model,
            rows=rows,
            valid=valid_rows,
            probe=found,
            target_shape=target_shape_of(model, found, rows),
            seed=seed,
            pretrained=pretrained,
            points_trained=pretrained,
            init=init,
            workers=workers,
            label=None,
            keeps_partial=on_interrupt == "return" and ranks.count() == 1,
        )
        if method is not None:
            method.check(model)
        early = [] if pretrained else checks.scale_warnings(model, rows)
        early += checks.output_warnings(model, found)
        for message in early:
            warn(message)
        with guarded(problem, method or time_budget, checkpoint) as problem:
            posterior, notes = _run(problem, method, time_budget, progress)
        posterior.preprocessing = preprocessing
        seen = [rows] if valid_rows is None else [rows, valid_rows]
        behind = trace_provenance(given, posterior, seen, pretrained=pretrained, init=init)
        for own in (posterior, *getattr(posterior, "members", ())):
            own.model.provenance = behind

    record = posterior.record
    late = [*checks.batch_norm_warnings(posterior.model), *record.warnings]
    for message in late:
        warn(message)
    posterior.record = replace(
        record,
        seed=int(seed),
        num_data=len(rows),
        num_parameters=count_parameters(posterior),
        data_digest=digest,
        seconds=time.perf_counter() - started,
        notes=(*notes, *record.notes),
        warnings=(*early, *late),
    )
    return posterior


def _run(
    problem: Problem, method: Method | None, time_budget: float | None, progress: bool
) -> tuple[Posterior, list[str]]:
    """Run the method, or the one chosen; also return the notes that arise here."""
    notes, speaks = [], progress and not ranks.own()
    if method is None:
        method, sentence = choose(problem, time_budget)
        notes.append(sentence)
        if speaks:
            print(sentence, file=sys.stderr)
        method.check(problem.model)
    if problem.valid is not None and not method.uses_valid:
        notes.append(f"{type(method).__name__} tunes nothing on valid=.")
    return method.run(replace(problem, label=type(method).__name__ if speaks else None)), notes


def _check_arguments(
    model: object, method: object, seed: object, pretrained: bool, init: object, workers: object
) -> None:
    if not isinstance(model, BNN):
        raise SettingError(
            f"fit needs a BNN, not a {type(model).__name__}: BNN(net, likelihood=Gaussian())."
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
    check_count("workers", workers)
