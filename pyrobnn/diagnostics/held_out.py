"""Rows that must be new to a posterior."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobnn.arviz_compat import Array
from pyrobnn.data.rows.provenance import Exposure, Provenance, row_hashes
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.preprocessing import preprocess
from pyrobnn.diagnostics.chains.draws import take_rows
from pyrobnn.diagnostics.overlap import overlap
from pyrobnn.errors import DataError, warn
from pyrobnn.inference.preparation.standardizing import for_methods
from pyrobnn.inference.provenance import NO_RECORD, ONLY_ENCODED
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.exposures import AUGMENTED, encoding_of, exposure_to
from pyrobnn.posterior.forms.stacked import StackedPosterior


@dataclass
class Screening:
    """Which rows some posteriors have seen. Each set holds names of posteriors.

    Attributes:
        seen: The rows that any of them was fitted or tuned on, (rows,).
        repeats: The rows that equal one of theirs, no more often than chance explains.
        by: Those that saw some.
        mixed: Those whose rows are here too, but cannot be told from repeats.
        unchecked: Those with rows behind them that cannot be recognised.
    """

    seen: Array
    repeats: Array
    by: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    unchecked: set[str] = field(default_factory=set)

    @property
    def kept(self) -> Array:
        """The numbers of the rows that none has seen."""
        return np.flatnonzero(~self.seen)

    def select(self, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        """Leave the seen rows out of what `Posterior.observed` returned."""
        return (take_rows(x, self.kept), take_rows(y, self.kept)) if self.seen.any() else (x, y)

    def left_out(self) -> str:
        """Say how many rows are left out."""
        return (
            f"{self.seen.sum():,} of these {len(self.seen):,} rows are left out, since "
            f"{_names(self.by)} was fitted or tuned on them."
        )

    def inseparable(self) -> str:
        """Say that some seen rows cannot be left out."""
        return (
            f"Some of these rows are among those that {_names(self.mixed)} was fitted to or tuned "
            f"on, and cannot be told from new rows that equal them by chance."
        )

    def sentences(self) -> list[str]:
        """Say what a reader of scores on the kept rows should know about them."""
        said = [self.left_out()] if self.seen.any() else []
        if count := (self.repeats & ~self.seen).sum():
            said.append(
                f"Of the rows scored, {count:,} equal a training row. They are kept, since rows "
                f"here repeat often enough for that to be chance."
            )
        if self.unchecked:
            said.append(
                f"It could not be checked that these rows are new to {_names(self.unchecked)}. "
                f"That takes the hashes of all the rows behind a fit, which a file has only after "
                f"save(path, row_hashes=True), and which rows augmented at random never have. "
                f"train= stands in for those of the training rows."
            )
        return said

    def add(self, name: str, rows: Rows, exposures: Iterable[Exposure]) -> None:
        """Look for `rows` in exposures that have their encoding."""
        hashes, given = row_hashes(rows.batches(rows.pass_size())), None
        # Several parts of one fit share their rows; the last of them is the fit itself.
        for exposure in {(id(e.rows), e.withheld): e for e in exposures}.values():
            if exposure.withheld:
                inputs, labelled = hashes.sort().values
                given = given or Exposure("", inputs, labelled=labelled)
                if given.seals[: len(exposure.withheld)] != exposure.withheld:
                    self.unchecked.add(name)
                    continue
                exposure = given
            shared = overlap(hashes, exposure)
            if not shared.seen:
                self.repeats |= shared.matches
            elif shared.separable:
                self.seen |= shared.matches
                self.by.add(name)
            else:
                self.repeats |= shared.matches
                self.mixed.add(name)

    def unless_all_seen(self) -> "Screening":
        """Leave out no row where that would leave none: such scores are asked for on purpose."""
        if self.seen.all() or (self.mixed and (self.seen | self.repeats).all()):
            self.seen[:] = False
        elif self.mixed:
            warn(f"{self.inseparable()} So these scores are not held out.")
        return self


def screen(posts: Mapping[str, Posterior], data: Any, train: Any = None) -> Screening:
    """Find the rows of `data` that any posterior has seen. `train` stands in for lost hashes."""
    screening = None
    for name, whole in posts.items():
        for post in _with_members(whole):
            rows = _rows(post, data)
            screening = screening or Screening(*np.zeros((2, len(rows)), bool))
            exposures, complete = _exposures(post, train)
            if exposures:
                screening.add(name, rows, exposures)
            if not complete:
                screening.unchecked.add(name)
    assert screening is not None
    return screening


def held_out(posts: Mapping[str, Posterior], data: Any, harm: str, train: Any = None) -> Screening:
    """Screen rows that must be new: warn of any that are left out, and raise if none are left.

    `harm` says what would go wrong with seen rows.
    """
    remedy = "Set some rows aside before fitting, and pass those."
    for name, post in posts.items():
        if post.was_fitted_on(data):
            raise DataError(
                f"These are the rows that {_names([name])} was fitted to, so {harm}. {remedy}"
            )
    screening = screen(posts, data, train)
    if screening.seen.all():
        raise DataError(
            f"All {len(screening.seen):,} rows are among those that {_names(screening.by)} was "
            f"fitted to "
            f"or tuned on, so {harm}. {remedy}"
        )
    if screening.mixed:
        raise DataError(f"{screening.inseparable()} So {harm}. {remedy}")
    if screening.seen.any():
        warn(screening.left_out())
    return screening


def recall(post: Posterior, data: Any) -> None:
    """Give a loaded posterior back the hashes of `data`, if it is a whole set behind the fit."""
    known, exposures = post.model.provenance, exposure_to(_rows(post, data), post.preprocessing)[0]
    if known is None:
        return
    seals = exposures.seals

    def restored(side: tuple[Exposure, ...]) -> tuple[Exposure, ...]:
        return tuple(replace(exposures, part=e.part) if e.withheld == seals else e for e in side)

    post.model.provenance = Provenance(restored(known.prior), restored(known.posterior))


def read_once(posts: Posterior | Iterable[Posterior], data: Any) -> Any:
    """Read a dataset into tensors, so that every use sees the same augmentation."""
    if not isinstance(data, Dataset | DataLoader):
        return data
    first, *others = [posts] if isinstance(posts, Posterior) else posts
    every = (part for post in (first, *others) for part in _with_members(post))
    if all(post.model.target_units is None for post in every):
        x, y = first.observed(data)
        return x if isinstance(x, Rows) else (x, y)
    # Each standardises the targets in its own way, so they must stay raw and unrounded.
    try:
        return for_methods(first.model).rows(data, torch.float64).tensors()
    except DataError:  # batches of unequal length
        return data


def kept_rows(post: Posterior, data: Any, screening: Screening) -> Rows:
    """Return the rows that a screening keeps, as the posterior's network reads them."""
    return _rows(post, data).subset(torch.from_numpy(screening.kept))


def _rows(post: Posterior, data: Any) -> Rows:
    return post.model.rows(preprocess(data, post.preprocessing))


def _with_members(post: Posterior) -> list[Posterior]:
    """List a posterior and the members of a stack, each of which reads rows in its own way."""
    members = post.members.values() if isinstance(post, StackedPosterior) else ()
    return [post, *(one for member in members for one in _with_members(member))]


def _exposures(post: Posterior, train: Any) -> tuple[list[Exposure], bool]:
    """Return the exposures that new rows can be compared with, and whether they are all."""
    known, encoding = post.model.provenance, encoding_of(post.preprocessing)
    # A mean and a scale learn too little from a row for it to count as seen.
    every = [] if known is None else [*known.prior, *known.posterior]
    every = [exposure for exposure in every if exposure.doubt != ONLY_ENCODED]
    hashed = [exposure for exposure in every if exposure.rows is not None or exposure.withheld]
    usable = [exposure for exposure in hashed if exposure.encoding == encoding]
    complete = known is not None and not any(
        e.doubt.endswith((AUGMENTED, NO_RECORD)) for e in every
    )
    complete &= len(usable) == len(hashed) or isinstance(post, StackedPosterior)
    if train is not None and (known is None or any(exposure.withheld for exposure in usable)):
        given = exposure_to(_rows(post, train), post.preprocessing)[0]
        seal = given.seals[:1]
        usable = [given, *(exposure for exposure in usable if exposure.withheld[:1] != seal)]
        complete |= known is None and post.was_fitted_on(train)
    return usable, complete


def _names(names: Iterable[str]) -> str:
    return " or ".join(repr(name) if name else "the posterior" for name in sorted(names))
