"""The models, settings and versions that reproduce the page."""

import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.reporting.parts import Evidence, Listing, Part, Section, Text
from pyrobnn.posterior.forms.stacked import StackedPosterior

ORDER = 90

_PACKAGES = ("pyrobnn", "torch", "pyro-ppl", "arviz", "numpy", "matplotlib")


def build(evidence: Evidence) -> Section:
    """Return the section."""
    parts: list[Part] = [Listing(evidence.method(e), _fit(e)) for e in evidence.entries]
    if parts:
        text = "Open a method for its model and settings, with all that was left out filled in."
        parts.insert(0, Text(text))
    versions = {"Python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    made = ", ".join(f"{name} {version}" for name, version in versions.items())
    parts.append(Text(f"Report made with seed {evidence.seed} and {made}.", note=True))
    return Section("Settings", parts)


def _fit(entry: Entry) -> dict[str, str]:
    record = entry.post.record
    texts = {
        "Method": f"{_call(record.settings)}\n# seed={record.seed}, on {record.num_data:,} rows",
        "Notes": "\n".join(record.notes),
        "Model": str(entry.post if isinstance(entry.post, StackedPosterior) else entry.post.model),
        "Learned": "\n".join(f"{key} = {_call(value, 4)}" for key, value in record.learned.items()),
        "Fitted with": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    return {caption: text for caption, text in texts.items() if text}


def _call(value: Any, figures: int | None = None) -> str:
    """Write a declaration as the Python that builds it, with floats cut to `figures` if given."""
    if isinstance(value, Mapping) and "type" in value:
        arguments = [f"{key}={_call(item)}" for key, item in value.items() if key != "type"]
        lines = "".join(f"\n{argument}," for argument in arguments).replace("\n", "\n    ")
        return f"{value['type']}({lines}\n)"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k!r}: {_call(v, figures)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        if figures and len(value) > 50:
            return f"{_call(value[:5], figures)[:-1]}, ... {len(value) - 5:,} more]"
        return "[" + ", ".join(_call(item, figures) for item in value) + "]"
    return f"{value:.{figures}g}" if figures and isinstance(value, float) else repr(value)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # run from a source tree
        return "(not installed)"
