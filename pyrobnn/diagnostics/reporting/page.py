"""Measure the posteriors, gather the sections, and write the page."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyrobnn.diagnostics.comparison import assess, check_posts, tabulate
from pyrobnn.diagnostics.explaining.baselines import baselines
from pyrobnn.diagnostics.guarantees.certificate import Certificate
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.reporting import sections, verdict
from pyrobnn.diagnostics.reporting.flags import as_flags
from pyrobnn.diagnostics.reporting.opening import on_forecasts, opening
from pyrobnn.diagnostics.reporting.parts import Evidence, Section
from pyrobnn.diagnostics.scores.one_step import one_step
from pyrobnn.diagnostics.sweeps.sensitivity import scores
from pyrobnn.errors import SettingError
from pyrobnn.files import replacing
from pyrobnn.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


_INTERNAL = 30  # the ORDER from which a table's page folds a section


@dataclass(frozen=True)
class Report:
    """A written report.

    Attributes:
        path: The HTML file.
        table: The table of `compare`; empty if there were no posteriors.
        verdict: The sentences that open the page.
        baselines: For a table with `train`, the scores of a constant, a linear model and boosted
            trees on the same rows; else empty.
    """

    path: Path
    table: pd.DataFrame = field(repr=False)
    verdict: list[str]
    baselines: pd.DataFrame = field(repr=False)

    def __str__(self) -> str:
        return "\n".join([*self.verdict, f"The full report is in {self.path}."])


def report(
    posts: Mapping[str, Posterior],
    data: Any,
    path: str | os.PathLike[str],
    *,
    train: Any = None,
    title: str | None = None,
    notes: Sequence[str] = (),
    shifts: Mapping[Any, Any] | None = None,
    ood: Mapping[str, Any] | None = None,
    sweep: xr.Dataset | None = None,
    certificates: Mapping[str, Certificate] | None = None,
    seed: int = 0,
    command_line: bool = False,
) -> Report:
    """Write one HTML file, needing no network, that says which posterior to trust and why.

    For posteriors of a table, it first says how well the target is predicted and which columns
    matter, and folds the checks of the methods away.

    Args:
        posts: Posteriors of one task, by name. It may be empty if there is a `sweep`.
        data: Held-out rows: (x, y), a `Dataset` or a `DataLoader`. Any that one of the posteriors
            was fitted or tuned on are left out for all, and the verdict says how many.
        path: The file to write. An earlier one is replaced only once the new one is whole.
        train: The rows the posteriors were fitted to, for baselines, PSIS-LOO and certificates.
            They also let `data` be checked for a posterior that was saved without `row_hashes`.
        title: The page's heading.
        notes: Sentences to show under it.
        shifts: Shifted test sets, as {angle in degrees, or a name: (x, y)}.
        ood: Out-of-distribution inputs, as {name: x}.
        sweep: The result of `diagnostics.sweep`.
        certificates: Results of `certify` by posterior, in place of the report's own attempts.
        seed: For predictions that draw at random.
        command_line: Word the advice as flags of `pyrobnn compare`.
    """
    import pandas as pd

    _check(posts, data, shifts, ood, sweep)
    if certificates is not None and not (
        isinstance(certificates, Mapping)
        and all(name in posts and isinstance(c, Certificate) for name, c in certificates.items())
    ):
        raise SettingError(f"certificates must map names from {list(posts)} to certify's results.")
    with replacing(path) as scratch:
        entries = assess(posts, data, train, seed, screened=True) if posts else []
        table = tabulate(entries) if entries else pd.DataFrame()
        evidence = Evidence(
            entries,
            table,
            style.colors(posts),
            shifts or {},
            ood or {},
            sweep,
            seed,
            data,
            train,
            certificates,
        )
        sentences = verdict.headline(entries) if entries else []
        if (about := evidence.preprocessing) is not None:
            if train is not None:
                x, y = entries[0].post.observed(evidence.scored)
                evidence = replace(evidence, baselines=baselines(about, train, x, y, seed))
            ranks = (
                [f"Of the methods, {' '.join(sentences[:2])}", *sentences[2:]]
                if entries[1:]
                else []
            )
            ahead = one_step(entries[0].post, evidence.scored, train, seed)
            sentences = opening(entries[0], about, evidence.baselines)
            sentences += [*([on_forecasts(ahead.summary)] if ahead else []), *ranks]
        ordered = _build(evidence)
        built = [section for _, section in ordered]
        if entries and entries[0].screening is not None:
            sentences += entries[0].screening.sentences()
        sentences += [sentence for section in built for sentence in section.sentences]
        findings = verdict.findings(entries)
        findings += [finding for section in built for finding in section.findings]
        findings = list(map(as_flags, findings)) if command_line else findings
        html = _render(
            title=title or ("Which posterior to trust" if posts else "Sensitivity sweep"),
            notes=[notes] if isinstance(notes, str) else notes,
            sentences=sentences,
            methods=[
                (evidence.method(entry), entry, [f for f in findings if f.name == entry.name])
                for entry in entries
            ],
            sections=[(s, about is not None and order >= _INTERNAL) for order, s in ordered],
            is_table=about is not None,
        )
        scratch.write_text(html, encoding="utf-8", errors="replace")
    simple = {one.name: one.scores.summary | {"seconds": one.seconds} for one in evidence.baselines}
    simple_table = pd.DataFrame.from_dict(simple, orient="index").rename_axis("name")
    return Report(Path(path), table, [*sentences, *map(str, findings)], simple_table)


def _build(evidence: Evidence) -> list[tuple[int, Section]]:
    from pyrobnn.diagnostics.reporting.figures import page_style

    modules = [
        importlib.import_module(module_info.name)
        for module_info in pkgutil.iter_modules(sections.__path__, f"{sections.__name__}.")
    ]
    with page_style():
        built = [(m.ORDER, m.build(evidence)) for m in sorted(modules, key=lambda m: m.ORDER)]
    return [(order, section) for order, section in built if section is not None]


def _render(**context: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(context)


def _check(posts: Any, data: Any, shifts: Any, ood: Any, sweep: Any) -> None:
    check_posts(posts)
    for label, given, form in (("shifts", shifts, "{30: (x, y)}"), ("ood", ood, "{'noise': x}")):
        if given is not None and not isinstance(given, Mapping):
            raise SettingError(
                f"{label} must be a dict such as {form}, not {type(given).__name__}."
            )
        if given and not posts:
            raise SettingError(f"{label} needs posteriors to score, and posts is empty.")
    if sweep is not None:
        scores(sweep, "nll")
    elif not posts:
        raise SettingError("A report needs posteriors, as {'name': post}, or a sweep.")
    if posts and data is None:
        raise SettingError("A report on posteriors needs held-out data, such as (x, y).")
