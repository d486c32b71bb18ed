"""The `pyrobnn` command. It only parses arguments, and imports torch once a command runs."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyrobnn.errors import PyroBNNError

app = typer.Typer(
    help="Fit Bayesian neural networks, and learn which inference to trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _reading(text: str, metavar: str) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Reading the table")


def _splitting(text: str, metavar: str, default: str) -> Any:
    return Option(
        help=text, metavar=metavar, show_default=default, rich_help_panel="Holding rows out"
    )


def _role(text: str) -> Any:
    return Option(help=text, metavar="COL", rich_help_panel="Columns with a role")


TableFile = Annotated[Path, Argument(help="CSV, TSV, xlsx or Parquet; may be gzipped.")]
Target = Annotated[
    str,
    Option(help="The column to predict: its name, or without names its position.", metavar="COL"),
]
ModelFile = Annotated[
    Path | None, Option(help="A model's TOML file.", show_default="sized for the table")
]
Code = Annotated[
    Path | None, Option(help="Your own classes, for TOML files to name.", metavar="FILE.py")
]
LikelihoodName = Annotated[
    str | None,
    Option(
        help="gaussian, heteroscedastic, student-t, mixture-density, log-normal, poisson, "
        "negative-binomial, ordinal, categorical or bernoulli.",
        metavar="NAME",
        show_default="by the target",
    ),
]
Methods = Annotated[
    list[str] | None,
    Option(
        help="By name (default, map, laplace, diffusion, sghmc, px-sghmc, mclmc, nuts, vi, "
        "low-rank-vi, swag, ensemble), as in 'SGHMC(num_samples=300)', or as a file.",
        metavar="NAME_OR_FILE...",
        show_default="default map laplace diffusion sghmc vi ensemble",
    ),
]
Folder = Annotated[
    Path | None, Option(help="The folder for the results.", metavar="DIR", show_default="in out/")
]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
TimeBudget = Annotated[
    float | None, Option(help="For the default and for each sampler.", metavar="SECONDS")
]
Workers = Annotated[int, Option(help="The number of processes to work in.")]
Device = Annotated[str | None, Option(help="Where to compute, such as cuda.", show_default="cpu")]
Time = Annotated[
    str | None, _splitting("Orders the rows; the latest are held out.", "COL", "a date")
]
Group = Annotated[str | None, _splitting("Names groups of rows, such as subjects.", "COL", "found")]
SplitKind = Annotated[
    str | None, _splitting("Hold rows out at random.", "random", "by time or group")
]
Weight = Annotated[str | None, _role("Relative weights of the training rows.")]
Exposure = Annotated[str | None, _role("What a count is proportional to, such as years at risk.")]
Event = Annotated[str | None, _role("1 where the target is exact, 0 where it is a lower bound.")]
CensoredBy = Annotated[str | None, _role("The reverse: 1 where the target is a lower bound.")]
Task = Annotated[str | None, _reading("Overrides the inferred task.", "regression|classification")]
Missing = Annotated[
    str | None,
    _reading("Keep a row with a gap (the default), drop it, or stop.", "fill|drop|error"),
]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether the first row holds names, if it is open.",
        rich_help_panel="Reading the table",
        show_default=False,
    ),
]
Category = Annotated[list[str] | None, _reading("Read a column as categories. Repeatable.", "COL")]
Ignore = Annotated[list[str] | None, _reading("Leave a column out. Repeatable.", "COL")]
Decimal = Annotated[str | None, _reading("The decimal mark, if the cells leave it open.", ".|,")]
Dates = Annotated[str | None, _reading("The order in dates, if it is open.", "dmy|mdy|ymd")]
Encoding = Annotated[str | None, _reading("If neither Unicode nor Windows-1252.", "NAME")]


@app.command()
def demo(
    out: Folder = None,
    method: Methods = None,
    seed: Seed = 0,
    workers: Workers = 1,
    device: Device = None,
) -> None:
    """Compare the default with baselines on a small regression and a small classification."""
    from pyrobnn.study import commands

    fitting = commands.Fitting(methods=method or (), seed=seed, workers=workers, device=device)
    _finish(commands.demo(fitting, out or Path("out", "demo")))


@app.command()
def compare(
    context: typer.Context,
    table: TableFile,
    target: Target,
    model: ModelFile = None,
    code: Code = None,
    likelihood: LikelihoodName = None,
    method: Methods = None,
    out: Folder = None,
    time_budget: TimeBudget = None,
    test_fraction: Annotated[float, Option(help="The share of rows to test on.")] = 0.2,
    seed: Seed = 0,
    workers: Workers = 1,
    device: Device = None,
    time: Time = None,
    group: Group = None,
    split: SplitKind = None,
    weight: Weight = None,
    exposure: Exposure = None,
    event: Event = None,
    censored: CensoredBy = None,
    task: Task = None,
    header: Header = None,
    missing: Missing = None,
    category: Category = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    dates: Dates = None,
    encoding: Encoding = None,
) -> None:
    """Split a table, fit each method, print a ranking and write a report."""
    from pyrobnn.study import commands
    from pyrobnn.study.datasets import Data

    data = Data(
        source=str(table.absolute()),
        target=target,
        test_fraction=test_fraction,
        **_table_options(context),
    )
    fitting = commands.Fitting(
        model=model,
        likelihood=likelihood,
        methods=method or (),
        time_budget=time_budget,
        seed=seed,
        workers=workers,
        device=device,
    )
    with _own_code(code):
        _finish(commands.compare(data, fitting, out or Path("out", data.name)))


@app.command()
def fit(
    context: typer.Context,
    table: TableFile,
    target: Target,
    out: Annotated[Path, Option(help="The posterior's file.", metavar="FILE")],
    model: ModelFile = None,
    code: Code = None,
    likelihood: LikelihoodName = None,
    method: Annotated[
        list[str] | None,
        Option(help="A method's name or TOML file.", metavar="NAME_OR_FILE", show_default="chosen"),
    ] = None,
    time_budget: TimeBudget = None,
    seed: Seed = 0,
    workers: Workers = 1,
    device: Device = None,
    time: Time = None,
    group: Group = None,
    split: SplitKind = None,
    weight: Weight = None,
    exposure: Exposure = None,
    event: Event = None,
    censored: CensoredBy = None,
    task: Task = None,
    header: Header = None,
    missing: Missing = None,
    category: Category = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    dates: Dates = None,
    encoding: Encoding = None,
) -> None:
    """Fit one method to all rows of a table, and save the posterior."""
    from pyrobnn.study import commands
    from pyrobnn.study.datasets import Data

    data = Data(source=str(table.absolute()), target=target, **_table_options(context))
    fitting = commands.Fitting(
        model=model,
        likelihood=likelihood,
        methods=method or (),
        time_budget=time_budget,
        seed=seed,
        workers=workers,
        device=device,
    )
    with _own_code(code):
        commands.fit_table(data, fitting, out)


@app.command()
def predict(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A posterior from fit or compare.")],
    table: TableFile,
    code: Code = None,
    level: Annotated[float, Option(help="The probability inside each interval.")] = 0.9,
    keep: Annotated[
        list[str] | None,
        Option(help="Copy an input column, or '*' for all. Repeatable.", metavar="COL"),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    header: Header = None,
    missing: Missing = None,
    decimal: Decimal = None,
    dates: Dates = None,
    encoding: Encoding = None,
) -> None:
    """Print intervals or class probabilities as CSV, a line for each row of a table."""
    from pyrobnn.data.tables.reading.grids import csv_text
    from pyrobnn.data.tables.reading.table import TableOptions
    from pyrobnn.study.predictions import predict_table

    options = TableOptions(**_table_options(context))
    with _own_code(code):
        rows = predict_table(
            file, table, options, level=level, keep=keep or (), seed=seed, device=device
        )
    typer.echo(csv_text(rows).encode(), nl=False)


@app.command()
def run(
    study: Annotated[Path, Argument(help="A study's TOML file.")],
    data: Annotated[
        Path | None,
        Option(help="The folder of named data sets.", metavar="DIR", show_default="PYROBNN_DATA"),
    ] = None,
    code: Code = None,
    out: Folder = None,
    seed: Annotated[
        list[int] | None, Option(help="Run this seed in place of the study's. Repeatable.")
    ] = None,
    workers: Workers = 1,
    device: Device = None,
) -> None:
    """Run a declared study, or resume it: data × models × methods × seeds × shifts."""
    from pyrobnn.study import console, read_study, run_study

    out = out or Path("out", study.stem)
    with _own_code(code):
        results = run_study(
            read_study(study, seeds=seed), out, data=data, workers=workers, device=device
        )
    console.show_results(results)
    console.say(f"\nResults: {out}", result=True)
    _finish(results.failures)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Exit 0 on success, 1 if some fits failed, 2 on bad input and 130 on Ctrl-C."""
    try:
        with _plain_warnings():
            app(
                _repeat_method(sys.argv[1:] if arguments is None else arguments),
                prog_name="pyrobnn",
            )
    except (PyroBNNError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)


def _own_code(path: Path | None) -> AbstractContextManager[None]:
    from pyrobnn.study import own_code

    return own_code(path)


def _table_options(context: typer.Context) -> dict[str, Any]:
    names: tuple[str, ...] = (
        "task",
        "header",
        "missing",
        "category",
        "ignore",
        "decimal",
        "dates",
        "encoding",
    )
    names += ("time", "group", "split", "weight", "exposure", "event", "censored")
    return {name: context.params[name] for name in names if context.params.get(name) is not None}


def _finish(failures: list[str]) -> None:
    if failures:
        typer.echo("\n".join(["Not everything finished:", *failures]), err=True)
        raise typer.Exit(1)


def _repeat_method(arguments: list[str]) -> list[str]:
    """Rewrite `--method a b` as `--method a --method b`, the only form that Typer parses."""
    result: list[str] = []
    for argument in arguments:
        is_method = argument.endswith((".toml", ")")) or not (
            "." in argument or os.path.isfile(argument)
        )
        if result[-2:-1] == ["--method"] and is_method and not argument.startswith("-"):
            result.append("--method")
        result.append(argument)
    return result


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each warning once, without its place in the source."""
    seen = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            typer.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


if __name__ == "__main__":
    main()
