"""One description of an object, as text for a terminal and as escaped HTML for a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

# Colours are inherited or translucent, so that light and dark themes both work.
_CELL = "text-align:left;padding:2px 16px 2px 0;border:0;white-space:nowrap"
_WARNING = "border-left:3px solid #e8790c;background:#e8790c22;padding:2px 8px;margin:4px 0"
_NESTED = "border-left:2px solid #8884;padding-left:12px;margin-top:8px"


@dataclass(frozen=True)
class Summary:
    """A title over sentences, a table whose first row is its header, and further summaries."""

    title: str
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    parts: Sequence["Summary"] = ()

    def text(self) -> str:
        """Return aligned lines, with control codes written out."""
        table = [[_printable(cell) for cell in row] for row in self.table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        heading = [_printable(self.title), *(f"  {_printable(line)}" for line in lines)]
        return "\n".join([*heading, *(part.text() for part in self.parts)])

    def html(self) -> str:
        """Return markup that needs no style sheet."""
        pieces = [f'<div style="font-weight:600">{escape(self.title)}</div>']
        pieces += [f'<div style="opacity:0.75">{escape(note)}</div>' for note in self.notes]
        pieces += [f'<div style="{_WARNING}">{escape(text)}</div>' for text in self.warnings]
        if self.table:
            header, *rows = self.table
            pieces.append(
                '<div style="max-height:24em;overflow:auto;margin-top:4px">'
                '<table style="margin:0;border-collapse:collapse;font-size:0.9em;color:inherit">'
                f"<thead>{_row(header, 'th')}</thead>"
                f"<tbody>{''.join(_row(row, 'td') for row in rows)}</tbody></table></div>"
            )
        pieces += [f'<div style="{_NESTED}">{part.html()}</div>' for part in self.parts]
        return f'<div style="line-height:1.5">{"".join(pieces)}</div>'


class Printed:
    """Prints as its `_summary`, in a terminal and in a notebook."""

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> Summary:
        raise NotImplementedError


def describe(model: Any, name: str) -> Summary:
    """Tabulate the prior of each parameter of a `RandomNetwork`, which the title calls `name`."""
    rows = [
        (
            key,
            "×".join(map(str, shape)) or "scalar",
            prior.describe_bias(block) if key == block.bias else prior.describe(block),
        )
        for block, prior in model.plan.items()
        for key, shape in block.shapes.items()
    ]
    total = sum(block.size for block in model.plan)
    title = f"{name}: {model.num_random:,} of {total:,} weights are random"
    return Summary(title, table=[("parameter", "shape", "prior"), *rows])


def _row(cells: Sequence[str], tag: str) -> str:
    inner = "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
