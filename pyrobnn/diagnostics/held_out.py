"""Rows that must be new to a posterior."""

from typing import Any

from torch import Tensor

from pyrobnn.errors import DataError
from pyrobnn.posterior import Posterior


def held_out(post: Posterior, data: Any, label: str, harm: str) -> tuple[Any, Tensor]:
    """Return `post.observed(data)`, or raise if the posterior recognises the rows as its own.

    `label` names the posterior in the message, and `harm` says what would go wrong.
    """
    rows = post.observed(data)
    if post.was_fitted_on(data):
        raise DataError(
            f"These are the rows that {label} was fitted to, so {harm}. Set some rows aside "
            f"before fitting, and pass those."
        )
    return rows
