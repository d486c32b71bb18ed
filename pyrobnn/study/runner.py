"""Run a study: check all of it, fit what is shared, score every cell, write tables and reports."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from pyrobnn import diagnostics, distributed
from pyrobnn.diagnostics.held_out import recall
from pyrobnn.errors import IncompatibleError
from pyrobnn.files import check_writable, replacing
from pyrobnn.inference.method import METHODS
from pyrobnn.inference.runtime.workers import finishing
from pyrobnn.network.switches import check_device
from pyrobnn.settings import Count, build, check
from pyrobnn.study import console
from pyrobnn.study.arms import Arm
from pyrobnn.study.cache import key, stored
from pyrobnn.study.code import LOADED, own_code
from pyrobnn.study.datasets import Split, load_split
from pyrobnn.study.datasets.named import data_folder
from pyrobnn.study.fits import Fit, with_steps
from pyrobnn.study.model import Model
from pyrobnn.study.results import Results
from pyrobnn.study.runs import Run
from pyrobnn.study.sources import Source
from pyrobnn.study.study_file import Study
from pyrobnn.study.transfer_priors import Learned

Cell: TypeAlias = tuple[Run, Arm]
Job: TypeAlias = tuple[str, Callable[[], Any]]  # a title for messages, and the work


@distributed.sharing(True)
def run_study(
    study: Study,
    out: str | os.PathLike[str],
    *,
    data: Path | None = None,
    workers: int = 1,
    device: str | None = None,
) -> Results:
    """Run whatever of `study` the folder `out` does not hold yet, and write its results there.

    Args:
        study: What `read_study` returned.
        out: Gets the CSV tables, `<data>/<model>/report.html`, any sweep, and `cache/`.
        data: The folder of named data sets; by default the one that PYROBNN_DATA names.
        workers: The number of processes that share the cells.
        device: Where to fit.
    """
    check("workers", workers, Count)
    check_device(device)
    device = distributed.local_device(device)
    out = Path(out).resolve()
    cells, swept = _plan(study, data_folder(data), out / "cache", device)
    check_writable(out / "results.csv", out / "summary.csv", out / "cache" / "probe")
    todo = [(run, arm) for run, arm in cells if not run.score_file(arm).exists()]
    distributed.all_gather(None)  # no rank may finish a cell before all have seen which are left
    console.say(f"{study.name}: {len(cells)} cells, of which {len(cells) - len(todo)} are done.")

    failures: list[str] = []
    attempt = partial(_attempt_all, workers=workers, failures=failures)
    needs = [run.shared_fit(arm) for run, arm in todo]
    starts = {fit.key: fit for fit in (*needs, *(run.pretraining for run in swept)) if fit}
    stage = "source task" if study.transfer else "pretraining"
    trained = attempt([(_stage_title(fit, stage), fit.file) for fit in starts.values()])
    broken = {name for name, path in zip(starts, trained, strict=True) if path is None}
    todo = [cell for cell, fit in zip(todo, needs, strict=True) if not (fit and fit.key in broken)]
    attempt([(_stage_title(fit, "first task"), fit.file) for fit in _common_first_tasks(todo)])
    attempt([(f"{_title(run)}, {arm.name}", partial(run.score, arm)) for run, arm in todo])
    cells = [(run, arm) for run, arm in cells if run.score_file(arm).exists()]
    scored = [({**run.labels, "method": arm.name}, run.score(arm)) for run, arm in cells]
    results = Results.collect(scored, failures)
    if not distributed.rank():
        results.save(out)

    swept = [run for run in swept if run.pretraining.key not in broken]
    files = attempt([(f"{_title(run)}, sweep", run.sweep) for run in swept])
    sweeps = [(run, file) for run, file in zip(swept, files, strict=True) if file]
    attempt(list(_write_ups(study, cells, sweeps, out)))
    return results


def _plan(
    study: Study, folder: Path | None, cache: Path, device: str | None
) -> tuple[list[Cell], list[Run]]:
    """List the cells and the runs to sweep. What cannot work raises here, before any training."""
    cells, swept, origin = [], [], None
    if study.transfer:
        data = study.transfer.data
        split = load_split(data, data.splits[0], folder)
        console.describe(split, f"{data.name}, the source task", columns=False)
        origin = Source.of(data, data.splits[0], folder, split)
    for data in study.data:
        for number in data.splits:
            split = load_split(data, number, folder)
            if number == data.splits[0]:
                console.describe(split, f"{data.name}, split {number}", columns=data.is_file)
                for model, arm in study.pairs():
                    try:
                        _check(study, model, arm, split)
                    except IncompatibleError as error:
                        raise IncompatibleError(f"{arm.name} on {data.name}: {error}") from None
            source = Source.of(data, number, folder, split)
            for seed in study.seeds:
                run = partial(Run, study, source, origin, seed=seed, cache=cache, device=device)
                cells += [(run(model), arm) for model, arm in study.pairs()]
                if study.sweep and number == data.splits[0]:
                    swept += [run(model) for model in study.models]
    return cells, swept


def _check(study: Study, model: Model, arm: Arm, split: Split) -> None:
    """Raise `IncompatibleError` if the arm cannot be fitted or scored as the study asks."""
    if split.task == "regression" and (study.certificate or study.choose_by == "accuracy"):
        raise IncompatibleError("Certificates and accuracy are for classification.")
    for candidate in arm.candidates(model):
        method = candidate.method.for_column() if arm.progressive else candidate.method
        if study.steps:
            method = with_steps(method, study.steps, len(split.train[1]))
        built = candidate.model.build(split, 0)
        if candidate.model.pyro is not None:  # `fit` checks the rest, once it has traced it
            if arm.pretrained or study.transfer or study.permutations or study.sweep:
                raise IncompatibleError(
                    "A [pyro] model cannot be pretrained, swept or transferred."
                )
            continue
        method.check(built)
        if study.certificate and not method.has_density:
            raise IncompatibleError("A certificate needs a posterior from Laplace or VI.")
        if any(isinstance(prior, Learned) for prior in built.plan.values()):
            givers = [method] if study.permutations and not arm.progressive else []
            if study.transfer and arm.transfer:
                givers.append(build(study.transfer.method, METHODS, "[transfer]"))
            if others := [giver.name for giver in givers if not giver.has_density]:
                raise IncompatibleError(
                    f"A Learned prior comes from Laplace or VI, but the earlier task is fitted by "
                    f"{others.pop()}. Change that method, or use Centered."
                )


def _common_first_tasks(cells: list[Cell]) -> list[Fit]:
    """List the fits that start several cells' sequences, which two workers must not both make."""
    firsts = [
        {fit.key: fit for fit in run.first_tasks(arm)}
        for run, arm in cells
        if run.study.permutations
    ]
    uses = Counter(name for fits in firsts for name in fits)
    return list({n: fit for fits in firsts for n, fit in fits.items() if uses[n] > 1}.values())


def _stage_title(fit: Fit, stage: str) -> str:
    source, model = fit.source, fit.candidate.model.name
    return f"{source.data.name}, split {source.split}, {model}, seed {fit.seed}, {stage}"


def _title(run: Run) -> str:
    return "{data}, split {split}, {model}, seed {seed}".format(**run.labels)


def _attempt_all(jobs: Sequence[Job], workers: int, failures: list[str]) -> list[Any]:
    """Do the jobs and return their values; one that fails gives None and joins `failures`."""
    values: list[Any] = [None] * len(jobs)
    distributed.all_gather(None)  # all that came before, such as deleting old reports, is done
    attempts = [partial(_attempt, work, LOADED.path) for _, work in jobs]
    for count, (at, (values[at], error)) in enumerate(finishing(attempts, workers), 1):
        title = jobs[at][0]
        console.say(f"[{count}/{len(jobs)}] {title}" + (f" failed: {error}" if error else ""))
        if error:
            failures.append(f"{title}: {error}")
    return values


def _attempt(work: Callable[[], Any], code: Path | None) -> tuple[Any, str]:
    try:
        with own_code(code):  # a worker has not run it yet
            return work(), ""
    except Exception as error:  # one cell's fault, of any kind, must not cost the others
        return None, console.explain(error)


def _write_ups(
    study: Study, cells: list[Cell], sweeps: list[tuple[Run, Path]], out: Path
) -> Iterator[Job]:
    """Yield the jobs that write each data set's merged sweep and its report for each model."""
    for data in study.data:
        swept = [(run, file) for run, file in sweeps if run.source.data is data]
        if swept:
            path = out / data.name / "sweep.nc"
            yield str(path), partial(_save_sweep, [file for _, file in swept], path)
        first = (data.name, data.splits[0], study.seeds[0])
        shown = [(r, a) for r, a in cells if (r.source.data.name, r.source.split, r.seed) == first]
        for model in study.models:
            path = out / data.name / model.name / "report.html"
            arms = [(run, arm) for run, arm in shown if arm.model or run.model is model]
            files = [file for run, file in swept if run.model is model]
            if arms and study.report and not study.permutations:
                title = f"{study.name}: {model.name} on {data.name}"
                yield str(path), partial(_report, arms, files, title, path)
            elif not distributed.rank():
                path.unlink(missing_ok=True)


def _merged(files: Sequence[Path]) -> Any:
    import xarray

    parts = [xarray.load_dataset(file, engine="h5netcdf") for file in files]
    return xarray.merge(parts, join="outer", compat="no_conflicts")


def _save_sweep(files: Sequence[Path], path: Path) -> None:
    with replacing(path) as scratch:
        _merged(files).to_netcdf(scratch, engine="h5netcdf")


def _report(cells: list[Cell], sweeps: list[Path], title: str, path: Path) -> None:
    """Write the report of the first split and seed, unless the cache has the same one."""
    first = cells[0][0]
    notes = [f"Shown: split {first.source.split}, seed {first.seed}. summary.csv has every run."]
    for run, arm in cells:
        if arm.model:
            notes.append(f"{arm.name} has a model of its own, {arm.model.name}.")
        if arm.grid:
            choice = run.score(arm)["facts"]["choice"]
            judge = "the bound" if run.study.choose_by == "bound" else "the validation rows"
            notes.append(f"For {arm.name}, {judge} chose {choice}.")

    def write(scratch: Path) -> None:
        split, angles = first.rows(), first.study.angles
        certified = cells if first.study.certificate else []
        posts = {arm.name: run.posterior(arm) for run, arm in cells}
        for post in posts.values() if split.valid else ():
            recall(post, split.valid)
        diagnostics.report(
            posts,
            split.test,
            scratch,
            train=split.train,
            title=title,
            notes=(*notes, *split.notes),
            shifts={angle: split.rotated(angle) for angle in angles} if angles[1:] else None,
            ood=split.ood or None,
            sweep=_merged(sweeps) if sweeps else None,
            certificates={arm.name: run.certificate(arm) for run, arm in certified},
            seed=first.seed,
        )

    contents = [(arm.name, run.score_file(arm).name) for run, arm in cells]
    name = key(title, notes, contents, [file.name for file in sweeps])
    try:
        cached = stored(first.cache / "reports" / f"{name}.html", write)
    except Exception:
        path.unlink(missing_ok=True)  # it would pass for this study's
        raise
    with replacing(path) as scratch:
        shutil.copyfile(cached, scratch)
