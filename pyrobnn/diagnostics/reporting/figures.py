"""Figures for the page: drawn off screen in one style, and embedded as SVG."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyrobnn.diagnostics.plots.style import FAINT, INK, MUTED
from pyrobnn.diagnostics.reporting.parts import WIDTH, Name, Picture

_FONT_SIZE = 9
_STYLE: dict[Any, Any] = {
    "font.size": _FONT_SIZE,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "axes.edgecolor": "#b9c0cc",
    "axes.labelcolor": MUTED,
    "xtick.color": "#b9c0cc",
    "ytick.color": "#b9c0cc",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.labelsize": _FONT_SIZE - 0.5,
    "ytick.labelsize": _FONT_SIZE - 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "axes.titlesize": _FONT_SIZE,
    "grid.color": FAINT,
    "lines.linewidth": 1.6,
    # Text stays text, so the browser's fonts draw the scripts that matplotlib's lack.
    "svg.fonttype": "none",
    "svg.hashsalt": "pyrobnn",
}


@contextmanager
def page_style() -> Iterator[None]:
    """Use the page's style for a block, whatever the user's own settings, then restore them."""
    kept = ("backend", "backend_fallback", "interactive")
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key not in kept}
    with warnings.catch_warnings(), matplotlib.rc_context(defaults | _STYLE):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def panel(size: tuple[float, float] = (WIDTH / 3, 2.6)) -> Axes:
    """Return the axes of a new figure that pyplot does not know of."""
    return Figure(figsize=size, layout="constrained").subplots()


def picture(
    ax: Axes, description: str, title: Name | None = None, key: Sequence[Name] = ()
) -> Picture:
    """Embed the figure that holds `ax`. `description` is its alternative text."""
    figure = ax.figure
    assert isinstance(figure, Figure)
    buffer = io.BytesIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", dpi=170, metadata=metadata)
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    return Picture(source, description, title, key)
