"""The jobs on one table: compare methods, fit one, and predict from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pyrobnn import diagnostics
from pyrobnn.data.columns import place
from pyrobnn.data.declared import Data
from pyrobnn.data.sheets import write_csv
from pyrobnn.data.splits import Split, load_split
from pyrobnn.errors import DataError, PyroBNNError, SettingError
from pyrobnn.files import replacing
from pyrobnn.inference import fit
from pyrobnn.models import Poisson
from pyrobnn.models.declared import build_likelihood
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.network.functional import check_device
from pyrobnn.posterior import Posterior
from pyrobnn.settings import check_choice, check_count
from pyrobnn.study import console
from pyrobnn.study.arms import Arm, read_arm
from pyrobnn.study.declared import check_names
from pyrobnn.study.model import Model, read_model

COMPARED = ("map", "laplace", "diffusion", "sghmc", "vi", "ensemble")
_EXPORTED = 5000  # test rows in a NetCDF file, which holds several numbers a row and draw
_DEMO = ("diabetes", "breast-cancer")
_LIKELIHOODS = {name.lower(): name for name in LIKELIHOODS}


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """How to fit: a model file (else the default MLP), method names or files, and where.

    `likelihood` is a name such as "poisson" or "student-t", and takes the place of the file's.
    """

    model: Path | None = None
    likelihood: str | None = None
    methods: Sequence[str] = ()
    seed: int = 0
    workers: int = 1
    device: str | None = None

    def __post_init__(self) -> None:
        check_count("--seed", self.seed, minimum=0)
        check_count("--workers", self.workers)
        check_device(self.device)

    def read_model(self) -> Model:
        """Return the declared model."""
        model = read_model(str(self.model), Path(), "--model") if self.model else Model()
        if self.likelihood is None:
            return model
        name = self.likelihood.lower().replace("-", "").replace("_", "")
        check_choice("--likelihood", name, _LIKELIHOODS)
        return replace(model, likelihood={"type": _LIKELIHOODS[name]})

    def read_arms(self, default: Sequence[str] = ()) -> list[Arm]:
        """Return the methods, or those of `default` if none is given."""
        entries = [part for entry in self.methods or default for part in entry.split(",") if part]
        return [read_arm(entry, Path(), "--method") for entry in entries]

    def fit(self, model: Model, arm: Arm | None, split: Split, on_interrupt: str) -> Posterior:
        """Fit `arm` to the training rows; with no arm, `fit` picks the method."""
        method = None
        if arm:
            (candidate,) = arm.candidates(model)
            model, method = candidate.model, candidate.method
        return fit(
            model.build(split, self.seed),
            split.train,
            method,
            seed=self.seed,
            workers=self.workers,
            device=self.device,
            preprocessing=split.preprocessing,
            on_interrupt=on_interrupt,
        )


def compare(data: Data, fitting: Fitting, out: Path) -> list[str]:
    """Split `data`, fit each method, print a ranking and write the results into `out`.

    Returns:
        A message for each method that failed. The others' results stand.
    """
    model, arms = fitting.read_model(), fitting.read_arms(COMPARED)
    check_names("--method", [arm.name for arm in arms])
    split = _load(data, model, fitting.seed, test=True)
    console.describe(split, data.name)
    model.build(split, fitting.seed)
    out.mkdir(parents=True, exist_ok=True)
    posts, failures = {}, []
    for arm in arms:
        saved, exported = out / f"{arm.name}.safetensors", out / f"{arm.name}.nc"
        try:
            post = fitting.fit(model, arm, split, "raise")  # a short fit must not be ranked
            post.save(saved)
            draws = diagnostics.to_arviz(post, split.test, max_rows=_EXPORTED, seed=fitting.seed)
            with replacing(exported) as scratch:
                draws.to_netcdf(str(scratch))
            posts[arm.name] = post
            console.say(f"Fitted {arm.name} in {post.record.seconds:.1f} s.")
        except Exception as error:  # one method's fault, of any kind, must not cost the others
            failures.append(f"{arm.name} failed: {console.explain(error)}")
            console.say(failures[-1])
    if not posts:
        raise PyroBNNError("No method could be fitted, so there is nothing to compare.")
    notes = [*failures, *console.reading(split), *_model_notes(model, arms, split)]
    title = f"{data.name}: predicting {split.train[1].name}"
    report = diagnostics.report(
        posts,
        split.test,
        out / "report.html",
        train=split.train,
        title=title,
        notes=notes,
        seed=fitting.seed,
    )
    table = report.table.rename_axis("method").reset_index()
    write_csv(table, out / "metrics.csv")
    console.show_scores(f"{data.name}, best first, on the test rows", table, ["method"])
    console.say("\n".join(["", *report.verdict, "", f"Report: {report.path}"]), result=True)
    return failures


def demo(fitting: Fitting, out: Path) -> list[str]:
    """Run `compare` on a regression set and a classification set, each into its own folder."""
    return [text for name in _DEMO for text in compare(Data(source=name), fitting, out / name)]


def fit_table(data: Data, fitting: Fitting, out: Path) -> None:
    """Fit one method to every row of `data`, and save the posterior as `out`."""
    model, arms = fitting.read_model(), fitting.read_arms()
    if len(arms) > 1:
        raise SettingError("fit takes one --method; compare takes several.")
    if out.is_dir() or out.resolve() == Path(data.source).resolve():
        raise SettingError(f"--out must name a file to write, as in post.safetensors, not {out}.")
    split = _load(data, model, 0, test=False)
    console.describe(split, data.name)
    out.parent.mkdir(parents=True, exist_ok=True)
    post = fitting.fit(model, arms[0] if arms else None, split, "return")
    post.save(out)
    for note in post.record.notes[0 if arms else 1 :]:  # `fit` has announced its own choice
        console.say(note)
    console.say(f"Fitted {post.record.method} in {post.record.seconds:.1f} s and saved {out}.")


def _load(data: Data, model: Model, seed: int, *, test: bool) -> Split:
    """Read the table for the task that the model's likelihood has, if it declares one."""
    likelihood = model.likelihood and build_likelihood(model.likelihood, "[likelihood]")
    if likelihood and data.is_file and data.task is None:
        data = replace(data, task=likelihood.task)  # type: ignore[union-attr]
    split = load_split(data, seed, test=test)
    if isinstance(likelihood, Poisson) and split.task == "regression":
        for _, y in (split.train, split.test):
            y = y.sort_index().astype(float)
            if (wrong := ((y < 0) | (y % 1 != 0)).to_numpy()).any():
                raise DataError(
                    f"The target {y.name!r} is {y[wrong].iloc[0]:g} in {place(y, wrong)}, but "
                    f"Poisson needs counts: 0, 1, 2 and so on."
                )
    return split


def _model_notes(model: Model, arms: Sequence[Arm], split: Split) -> list[str]:
    """Say which network there is, and which prior each method got."""
    net = model.build(split, 0).network.module.declaration()  # type: ignore[operator]
    priors: dict[str, list[str]] = {}
    for arm in arms:
        priors.setdefault(_spell(arm.candidates(model)[0].model.prior), []).append(arm.name)
    uses = [f"The prior is {prior} for {', '.join(names)}." for prior, names in priors.items()]
    if model.likelihood:
        uses.append(f"The likelihood is {_spell(model.likelihood)}.")
    return [f"The network is {_spell(net)}.", *uses]


def _spell(declared: object) -> str:
    if not isinstance(declared, dict):
        return repr(declared)
    arguments = ", ".join(f"{k}={_spell(v)}" for k, v in declared.items() if k != "type")
    return f"{declared.get('type', '')}({arguments})"
