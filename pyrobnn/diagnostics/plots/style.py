"""What all plots share: colours, axes, and names drawn as they are written."""

from __future__ import annotations

import colorsys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, MUTED, FAINT = "#1d2433", "#667085", "#e8ebf0"
ACCENT = "#2f6fde"
DASHED = (0, (4, 3))
SCRATCH = (4.0, 3.0)  # the size of a figure that is drawn only to be copied
_PALETTE = (
    ACCENT,
    "#e8790c",
    "#12986b",
    "#c2418f",
    "#7652d6",
    "#0c9fb8",
    "#d13b3b",
    "#9a7b0a",
    "#5b6b82",
)


def colors(names: Iterable[Any]) -> dict[Any, str]:
    """Give each name a colour of its own, in order."""
    return {
        name: _PALETTE[index]
        if index < len(_PALETTE)
        else _hex(colorsys.hls_to_rgb(index * 0.382 % 1, 0.42, 0.55))
        for index, name in enumerate(names)
    }


def shades(color: str, count: int) -> list[str]:
    """Return `count` tones of a "#rrggbb" colour, from dark to light."""
    rgb = np.array([int(color[i : i + 2], 16) / 255 for i in (1, 3, 5)])
    mixes = np.linspace(-0.6, 0.6, count) if count > 1 else [0.0]
    return [_hex(rgb + abs(mix) * ((mix > 0) - rgb)) for mix in mixes]


def literal(name: Any, limit: int = 40) -> str:
    """Return a name as matplotlib must be given it: no maths, no control codes, not too long."""
    text = "".join(char if char.isprintable() else " " for char in str(name))
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    return text.replace("$", r"\$")


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[Any]) -> None:
    """Add a legend that keeps every name; matplotlib drops those with a leading underscore."""
    box = ax.legend(handles, ["name"] * len(handles), frameon=False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(literal(name))


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or else the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def copy_marks(source: Axes, ax: Axes) -> None:
    """Draw the lines and bars of `source` on `ax`, and take over its limits.

    ArviZ 1.x opens its own figures, and cannot be made to draw every plot on given axes.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.patches import Rectangle

    frames = {
        id(source.get_xaxis_transform()): ax.get_xaxis_transform(),
        id(source.get_yaxis_transform()): ax.get_yaxis_transform(),
    }
    for line in source.lines:
        names = ("color", "alpha", "linewidth", "linestyle", "drawstyle", "zorder")
        look = {name: getattr(line, f"get_{name}")() for name in names}
        ax.plot(
            *line.get_data(), transform=frames.get(id(line.get_transform()), ax.transData), **look
        )
    for bar in source.patches:
        if isinstance(bar, Rectangle):
            face, edge = bar.get_facecolor(), bar.get_edgecolor()
            ax.add_patch(
                Rectangle(bar.get_xy(), bar.get_width(), bar.get_height(), fc=face, ec=edge)
            )
    for lines in source.collections:
        if isinstance(lines, LineCollection):
            ax.add_collection(LineCollection(lines.get_segments(), colors=INK, linewidths=1))
    ax.set(xlim=source.get_xlim(), ylim=source.get_ylim())


def _hex(rgb: Iterable[float]) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
