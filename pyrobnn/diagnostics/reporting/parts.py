"""What a section is given, and the parts it answers with. All text is escaped on the page."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pyrobnn.data.inputs.labels import paired
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.explaining.baselines import Baseline
from pyrobnn.diagnostics.guarantees.certificate import Certificate
from pyrobnn.diagnostics.reporting.verdict import Finding

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

WIDTH = 10.2  # of the page, in the inches that figures are drawn in


@dataclass(frozen=True)
class Evidence:
    """All that a section may draw on.

    Attributes:
        entries: The measured posteriors, best first; none on a page with only a sweep.
        table: The table of `compare`.
        colors: Each posterior's colour.
        data: The rows as the user gave them, with any that an entry's `screening` left out.
        baselines: Simple models of a table, if its training rows were given.
    """

    entries: list[Entry]
    table: pd.DataFrame
    colors: dict[str, str]
    shifts: Mapping[Any, Any]
    ood: Mapping[str, Any]
    sweep: xr.Dataset | None
    seed: int
    data: Any = None
    train: Any = None
    certificates: Mapping[str, Certificate] | None = None
    baselines: Sequence[Baseline] = ()

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The best posterior's, if the page is about a table's held-out rows."""
        table = self.entries[0].post.preprocessing if self.entries else None
        if table is None or any(entry.seen for entry in self.entries):
            return None
        return None if any(column.kind == "words" for column in table.columns) else table

    @property
    def scored(self) -> Any:
        """`data` less the rows that were left out, if it is a pair."""
        screening = self.entries[0].screening if self.entries else None
        if screening is None or not isinstance(self.data, tuple | list):
            return self.data
        return screening.select(*paired(*self.data))

    @property
    def columns(self) -> int:
        """How many pictures stand side by side in a gallery with one for each entry."""
        return 4 if len(self.entries) == 4 or len(self.entries) > 6 else 3

    def size(self, height: float) -> tuple[float, float]:
        """Return the size in inches of a picture in such a gallery."""
        return WIDTH / self.columns, height

    def method(self, entry: Entry) -> Name:
        """Return an entry's name with its colour."""
        return Name(entry.name, self.colors[entry.name])


@dataclass(frozen=True)
class Name:
    """A name, shown beside a dot of its colour if it has one."""

    text: str
    color: str | None = None


@dataclass(frozen=True)
class Cell:
    """A table cell. Numbers may be toned "best" or "bad"; text "words", "good" or "flag"."""

    text: str
    tone: str = ""


@dataclass(frozen=True)
class Text:
    """A paragraph in which backticks mark code. A note is set smaller."""

    kind: ClassVar[str] = "text"
    text: str
    note: bool = False


@dataclass(frozen=True)
class Heading:
    """A heading within a section."""

    kind: ClassVar[str] = "heading"
    name: Name


@dataclass(frozen=True)
class Table:
    """Rows under their column names. Each cell is a `Cell`, a `Name` or a formatted number."""

    kind: ClassVar[str] = "table"
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Picture:
    """A figure as `figures.picture` embeds it, with a title above and a legend below."""

    source: str
    description: str
    title: Name | None = None
    key: Sequence[Name] = ()


@dataclass(frozen=True)
class Gallery:
    """Pictures in a grid of at most `columns` across."""

    kind: ClassVar[str] = "gallery"
    pictures: Sequence[Picture]
    columns: int = 3


@dataclass(frozen=True)
class Key:
    """A legend of names and colours."""

    kind: ClassVar[str] = "key"
    names: Sequence[Name]


@dataclass(frozen=True)
class Listing:
    """Preformatted texts by caption, folded away under a name."""

    kind: ClassVar[str] = "listing"
    name: Name
    texts: Mapping[str, str]


Part = Text | Heading | Table | Gallery | Key | Listing


@dataclass(frozen=True)
class Section:
    """A titled run of parts, with what it adds to the verdict at the top of the page."""

    title: str
    parts: Sequence[Part]
    sentences: Sequence[str] = ()
    findings: Sequence[Finding] = ()


def number(value: float, decimals: int = 3) -> str:
    """Write a number for a table, in scientific notation if `decimals` would not suit it."""
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    plain = value == 0 or decimals == 0 or 10.0**-decimals <= abs(value) < 1e7
    text = f"{value + 0.0:,.{decimals}f}" if plain and abs(value) < 1e12 else f"{value:.1e}"
    return text.replace("-", "−")


def three_figures(values: Any) -> Callable[[float], str]:
    """Return a way to write numbers in any units, which gives the smallest three figures."""
    least = min(values)
    decimals = max(0, 2 - math.floor(math.log10(least))) if 0 < least < math.inf else 3
    return lambda value: number(value, decimals)


def column(values: Sequence[float], best: Any = None, form: Any = number) -> list[Cell]:
    """Write a column of numbers, marking those that read the same as `best(values)`."""
    known = [value for value in values if not math.isnan(value)]
    texts = [form(value) for value in values]
    marked = form(best(known)) if best and known and len(set(texts)) > 1 else None
    return [Cell(text, "best" if text == marked else "") for text in texts]
