"""Priors from the tables of a TOML file or a saved posterior."""

from collections.abc import Mapping
from typing import Any

from pyrobnn.models.plan import LastLayer, Priors
from pyrobnn.models.priors import PRIORS
from pyrobnn.settings import build


def build_priors(declared: Any, where: str, known: Mapping[str, Any] = PRIORS) -> Priors:
    """Build one prior's table, or a table from patterns to such tables, of the `known` classes."""
    patterns = isinstance(declared, Mapping) and declared
    if patterns and all(isinstance(table, Mapping) for table in declared.values()):
        return {key: build(table, known, f"{key!r} of {where}") for key, table in declared.items()}
    classes: dict[str, Any] = {**known, "LastLayer": LastLayer}
    return build(declared, classes, where)
