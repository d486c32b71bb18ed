"""Rows that must be new to a posterior."""

from typing import Any

import numpy as np
from torch import Tensor

from pyrobnn.data.provenance import Exposure
from pyrobnn.errors import DataError, warn
from pyrobnn.inference.provenance import exposure_to
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import preprocess

_FALSE_ALARMS = 1e-3


def held_out(post: Posterior, data: Any, label: str, harm: str) -> tuple[Any, Tensor]:
    """Return `post.observed(data)`, having checked that the rows are new.

    The training set itself raises. Inputs that the fit has seen only warn, since they may come
    with new measurements. `label` names the posterior, and `harm` says what would go wrong.
    """
    rows = post.observed(data)
    if post.was_fitted_on(data):
        raise DataError(
            f"These are the rows that {label} was fitted to, so {harm}. Set some rows aside "
            f"before fitting, and pass those."
        )
    if known := _known_inputs(post, data):
        warn(
            f"{known:,} of these {len(rows[1]):,} rows have inputs that {label} was fitted or "
            f"tuned on. If they are the same observations, {harm}; leave them out."
        )
    return rows


def exposures(post: Posterior, data: Any) -> list[Exposure]:
    """Return the fingerprints of rows as the posterior reads them."""
    return exposure_to(post.model.rows(preprocess(data, post.preprocessing)), post.preprocessing)


def _known_inputs(post: Posterior, data: Any) -> int:
    """Count the inputs that the fit has seen, or return 0 if chance explains that many.

    Inputs with few values recur in any honest split. A new row matches a training row about as
    often as a training row matches another (Good and Turing), which sets the rate to beat.
    """
    from scipy.special import bdtrc

    if post.model.provenance is None:
        return 0
    new, most = exposures(post, data)[0], 0
    assert new.rows is not None
    for seen in post.model.provenance.posterior:
        if seen.rows is not None and seen.encoding == new.encoding:
            values, counts = np.unique(seen.rows.numpy(), return_counts=True)
            matches, repeats = np.isin(new.rows.numpy(), values).sum(), counts[counts > 1].sum()
            # Repeats come in pairs; this is about three standard errors above their count.
            rate = min(1.0, (np.sqrt(repeats) + 3) ** 2 / len(seen.rows))
            if matches and bdtrc(matches - 1, len(new.rows), rate) < _FALSE_ALARMS:
                most = max(most, int(matches))
    return most
