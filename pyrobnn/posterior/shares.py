"""Stacking (Yao et al., 2018): the weights under which a mixture predicts best."""

import numpy as np

from pyrobnn.arviz_compat import Array
from pyrobnn.errors import DataError

_NEGLIGIBLE = 1e-6


def best_shares(log_scores: Array) -> Array:
    """Return the weights of the mixture with the best total of (rows, members) log scores."""
    from scipy.optimize import LinearConstraint, minimize

    best = log_scores.max(1, keepdims=True)
    if not np.isfinite(best).all():
        row = int(np.argmin(np.isfinite(best)))
        raise DataError(
            f"Row {row} (counting from 0) has no finite log score in any mixture. Check its target."
        )
    density, size = np.exp(log_scores - best), log_scores.shape[1]

    def loss(shares: Array) -> tuple[float, Array]:
        mixed = density @ shares
        return -np.log(mixed).mean(), -(density / mixed[:, None]).mean(0)

    shares = minimize(
        loss,
        np.full(size, 1 / size),
        jac=True,
        method="SLSQP",
        bounds=[(_NEGLIGIBLE / 100, 1)] * size,
        constraints=LinearConstraint(np.ones(size), 1, 1),
        options={"ftol": 1e-12, "maxiter": 1000},
    ).x
    # The loss is convex, and an EM step never raises it: these mend a search that ended early.
    for _ in range(50):
        shares = shares * -loss(shares)[1]
    shares[shares < _NEGLIGIBLE] = 0
    return shares / shares.sum()
