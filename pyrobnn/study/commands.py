"""The jobs on one table: compare methods, fit one, and predict from it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pyrobnn import diagnostics
from pyrobnn.data.tables.names import first_row
from pyrobnn.errors import DataError, PyroBNNError, SettingError
from pyrobnn.files import check_writable, replacing
from pyrobnn.inference import fit
from pyrobnn.inference.auto.table_model import table_model
from pyrobnn.inference.ensemble.table import TableEnsemble
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.models import Likelihood, NegativeBinomial
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.models.likelihoods.base import TargetError
from pyrobnn.network.switches import check_device
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, Positive, Whole, check, check_choice
from pyrobnn.study import console
from pyrobnn.study.arms import Arm, read_arm
from pyrobnn.study.datasets import Data, Split, load_split
from pyrobnn.study.model import Model, read_model
from pyrobnn.study.ranking import FILES, is_censored, rank
from pyrobnn.study.study_file import check_names
from pyrobnn.study.transfer_priors import build_likelihood

DEFAULT = "default"
COMPARED = (DEFAULT, "map", "laplace", "diffusion", "sghmc", "vi", "ensemble")
_COMPARED_ON_PYRO = ("map", "laplace", "mclmc", "vi")
_DEMONSTRATED = (DEFAULT, "map", "ensemble")
_EXPORTED = 5000  # test rows in a NetCDF file, which holds several numbers a row and draw
_DEMO = ("diabetes", "breast-cancer")
_LIKELIHOODS = {name.lower(): name for name in LIKELIHOODS if name != "Censored"}


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """How to fit: a model file (else the default model), method names or files, and where.

    `likelihood` is a name such as "poisson" or "student-t", and takes the place of the file's.
    """

    model: Path | None = None
    likelihood: str | None = None
    methods: Sequence[str] = ()
    time_budget: float | None = None
    seed: int = 0
    workers: int = 1
    device: str | None = None

    def __post_init__(self) -> None:
        check("--seed", self.seed, Whole)
        check("--time-budget", self.time_budget, Positive | None)
        check("--workers", self.workers, Count)
        check_device(self.device)

    def read_model(self) -> Model:
        """Return the declared model."""
        model = read_model(str(self.model), Path(), "--model") if self.model else Model()
        if self.likelihood is None:
            return model
        name = self.likelihood.lower().replace("-", "").replace("_", "")
        check_choice("--likelihood", name, _LIKELIHOODS)
        return replace(model, likelihood={"type": _LIKELIHOODS[name]})

    def read_arms(self, default: Sequence[str] = ()) -> dict[str, Arm | None]:
        """Return the methods by name, or those of `default`. With `None`, `fit` picks one."""
        lists = (
            entry.split(",") if "(" not in entry else [entry] for entry in self.methods or default
        )
        entries = [entry for some in lists for entry in some if entry]
        arms = [None if e == DEFAULT else read_arm(e, Path(), "--method") for e in entries]
        check_names("--method", names := [arm.name if arm else DEFAULT for arm in arms])
        return dict(zip(names, arms, strict=True))

    def fit(self, model: Model, arm: Arm | None, split: Split, path: Path) -> Posterior:
        """Fit `arm` to the training rows, and save the posterior."""
        method, table = None, split.preprocessing
        if arm:
            (candidate,) = arm.candidates(model)
            model, method = candidate.model, candidate.method
        if is_default := self.uses_table_model(arm):
            assert table is not None
            likelihood = model.likelihood and build_likelihood(model.likelihood, "[likelihood]")
            built = table_model(
                split.train[0], table, likelihood=likelihood or None, seed=self.seed
            )
        post = fit(
            built if is_default else model.build(split, self.seed),
            split.train,
            method,
            seed=self.seed,
            workers=self.workers,
            device=self.device,
            preprocessing=table,
            time_budget=self.time_budget if method is None or isinstance(method, Sampler) else None,
            on_interrupt="raise",  # a short fit must be neither ranked nor saved
        )
        post.save(path) if is_default else model.save(post, split, path)
        return post

    def uses_table_model(self, arm: Arm | None) -> bool:
        """Tell whether an arm gets `table_model`, as it does unless a model or method is named."""
        return self.model is None and (arm is None or arm.method["type"] == TableEnsemble.__name__)


def compare(data: Data, fitting: Fitting, out: Path) -> list[str]:
    """Split `data`, fit each method, print a ranking and write the results into `out`.

    Returns:
        A message for each method that failed. The others' results stand.
    """
    model = fitting.read_model()
    usual = COMPARED[1:] if fitting.model else COMPARED
    arms = fitting.read_arms(usual if model.pyro is None else _COMPARED_ON_PYRO)
    split = _load(data, model, fitting.seed, test=True)
    console.describe(split, data.name)
    model.build(split, fitting.seed)
    files = [*FILES, *(f"{name}.{kind}" for name in arms for kind in ("safetensors", "nc"))]
    _check_outputs(data, *(out / name for name in files))
    with _staging(out) as folder:
        posts, failures = _fit_all(model, arms, split, fitting, folder)
        notes = [*failures, *console.reading(split), *_model_notes(model, arms, split, fitting)]
        title = f"{data.name}: predicting {split.train[1].name}"
        table, verdict = rank(posts, split, folder, fitting.seed, title=title, notes=notes)
        stale = [name for name in FILES if not (folder / name).exists()]
    for name in stale:  # they would pass for this comparison's
        (out / name).unlink(missing_ok=True)
    console.show_scores(f"{data.name}, best first, on the test rows", table, ["method"])
    console.show_apart(table[table["method"].isin(posts)], ["method"])
    where = ["", f"Report: {out / 'report.html'}"] * (not stale)
    console.say("\n".join(["", *verdict, *where]), result=True)
    return failures


def demo(fitting: Fitting, out: Path) -> list[str]:
    """Run `compare` on a regression set and a classification set, each into its own folder."""
    fitting = replace(fitting, methods=fitting.methods or _DEMONSTRATED)
    return [text for name in _DEMO for text in compare(Data(source=name), fitting, out / name)]


def fit_table(data: Data, fitting: Fitting, out: Path) -> None:
    """Fit one method to every row of `data`, and save the posterior as `out`."""
    model, arms = fitting.read_model(), list(fitting.read_arms([DEFAULT]).values())
    if len(arms) > 1:
        raise SettingError("fit takes one --method; compare takes several.")
    if out.is_dir():
        raise SettingError(f"--out must name a file to write, as in post.safetensors, not {out}.")
    split = _load(data, model, 0, test=False)
    console.describe(split, data.name)
    _check_outputs(data, out)
    post = fitting.fit(model, arms[0], split, out)
    for note in post.record.notes[0 if arms[0] else 1 :]:  # `fit` has announced its own choice
        console.say(note)
    console.say(f"Fitted {post.record.method} in {post.record.seconds:.1f} s and saved {out}.")


def _fit_all(
    model: Model, arms: Mapping[str, Arm | None], split: Split, fitting: Fitting, folder: Path
) -> tuple[dict[str, Posterior], list[str]]:
    """Fit and save each method; return the posteriors, and a message for each failure."""
    posts, failures = {}, []
    for name, arm in arms.items():
        try:
            post = fitting.fit(model, arm, split, folder / f"{name}.safetensors")
            if not is_censored(post):
                draws = diagnostics.to_arviz(
                    post, split.test, max_rows=_EXPORTED, seed=fitting.seed
                )
                with replacing(folder / f"{name}.nc") as scratch:
                    draws.to_netcdf(str(scratch))
            posts[name] = post
            console.say(f"Fitted {name} in {post.record.seconds:.1f} s.")
        except Exception as error:  # one method's fault, of any kind, must not cost the others
            failures.append(f"{name} failed: {console.explain(error)}")
            console.say(failures[-1])
    if not posts:
        raise PyroBNNError("No method could be fitted, so there is nothing to compare.")
    return posts, failures


def _check_outputs(data: Data, *paths: Path) -> None:
    for path in paths:
        if path.exists() and data.is_file and path.samefile(data.source):
            raise SettingError(f"--out must name another place: {path} is the table itself.")
    check_writable(*paths)


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Yield a folder whose files move into `out` if the block succeeds, and else stay there."""
    folder = Path(tempfile.mkdtemp(prefix="unfinished-", dir=out))
    try:
        yield folder
        for file in list(folder.iterdir()):
            file.replace(out / file.name)
    finally:
        if any(folder.iterdir()):
            console.say(f"No file in {out} was replaced. What was finished is in {folder}.")
        else:
            folder.rmdir()


def _load(data: Data, model: Model, seed: int, *, test: bool) -> Split:
    """Read the table for the task that the model's likelihood has, if it declares one."""
    likelihood = model.likelihood and build_likelihood(model.likelihood, "[likelihood]")
    if likelihood and data.is_file and data.task is None:
        data = replace(data, task=likelihood.task)  # type: ignore[union-attr]
    split = load_split(data, seed, test=test)
    if not likelihood and data.exposure:
        likelihood = NegativeBinomial()
    if isinstance(likelihood, Likelihood) and split.task == "regression":
        _check_targets(likelihood.plain, pd.concat([split.train[1], split.test[1]]).sort_index())
    return split


def _check_targets(likelihood: Likelihood, y: pd.Series) -> None:
    """Raise on the first target that the likelihood rules out, by its row in the file."""
    if likelihood.standardizes or type(likelihood) not in LIKELIHOODS.values():
        return
    try:
        likelihood.check(torch.zeros(1, 1), torch.tensor(y.to_numpy(float)))
    except TargetError as error:
        wrong = np.arange(len(y)) == error.row
        raise DataError(
            f"The target {y.name!r} is {y.iloc[error.row]:g} in {first_row(y, wrong)}, but "
            f"{error.reason}."
        ) from None


def _model_notes(
    model: Model, arms: Mapping[str, Arm | None], split: Split, fitting: Fitting
) -> list[str]:
    """Say which network and which prior each method got."""
    if model.pyro is not None:
        return [f"The Pyro model is {_spell(dict(model.pyro))}."]
    own = [name for name, arm in arms.items() if fitting.uses_table_model(arm)]
    notes = [f"{name} has a network and priors that are sized for the table." for name in own]
    priors: dict[str, list[str]] = {}
    for name in (name for name in arms if name not in own):
        declared = arm.candidates(model)[0].model if (arm := arms[name]) else model
        priors.setdefault(_spell(declared.prior or {"type": "Isotropic"}), []).append(name)
    if priors:
        module = model.build(split, 0).network.module
        net = module.declaration() if hasattr(module, "declaration") else dict(model.net)
        notes.append(f"The network {'of the others ' * bool(own)}is {_spell(net)}.")
    notes += [f"The prior is {prior} for {', '.join(names)}." for prior, names in priors.items()]
    return notes + [f"The likelihood is {_spell(model.likelihood)}."] * bool(model.likelihood)


def _spell(declared: object) -> str:
    if not isinstance(declared, dict):
        return repr(declared)
    arguments = ", ".join(f"{k}={_spell(v)}" for k, v in declared.items() if k != "type")
    return f"{declared.get('type', '')}({arguments})"
