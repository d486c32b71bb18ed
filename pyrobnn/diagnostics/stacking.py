"""Weigh posteriors by how well their mixture predicts held-out rows."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrobnn.data.provenance import Exposure, Provenance
from pyrobnn.diagnostics.comparison import check_posts
from pyrobnn.diagnostics.held_out import exposures, held_out
from pyrobnn.diagnostics.metrics import Array, as_array
from pyrobnn.errors import DataError, IncompatibleError, SettingError, warn
from pyrobnn.posterior import Posterior, Record
from pyrobnn.posterior.base import digest_of, preprocess
from pyrobnn.posterior.stacked import StackedPosterior

_NEGLIGIBLE = 1e-6
_ROWS_PER_MEMBER = 10


def stack(posts: Mapping[str, Posterior], data: Any, *, seed: int = 0) -> StackedPosterior:
    """Return the mixture of posteriors that has the best log score on held-out rows.

    The shares w maximise Σ_i log Σ_k w_k p_k(y_i | x_i) over the simplex. Unlike averaging by
    evidence, that does not assume that one of the models is true.

    Args:
        posts: Posteriors for the same inputs and targets, by name. They may differ in method,
            prior, likelihood and network.
        data: Rows that none was fitted to. Judge the result on yet others.
        seed: For predictions that draw at random.

    Raises:
        DataError: If `data` is a member's training set. A part of one gets a warning.
        IncompatibleError: If the posteriors do not predict the same thing.
    """
    started = time.perf_counter()
    check_posts(posts)
    if not posts:
        raise SettingError("stack needs posteriors, as {'laplace': post, 'sghmc': other}.")
    log_scores, traits = [], {}
    for name, post in posts.items():
        traits[name] = _traits(post)
        _check_alike(traits, name)
        x, y = held_out(post, data, repr(name), "the shares would go to whatever overfits most")
        prediction = post.predict(x, seed=seed)
        if post.task == "classification":
            traits[name]["shape of a row's probabilities"] = tuple(prediction.probs.shape[1:])
            traits[name]["ignore_index"] = prediction.ignore_index
        else:  # a probability and a density are not on one scale
            traits[name]["kind of target"] = "counts" if prediction.is_discrete else "real numbers"
        _check_alike(traits, name)
        log_scores.append(as_array(prediction.log_prob(y)))
    shares = dict(zip(posts, best_shares(np.stack(log_scores, 1)).tolist(), strict=True))
    stacked = StackedPosterior({n: post for n, post in posts.items() if shares[n]}, shares)
    rows = stacked.model.rows(preprocess(data, stacked.preprocessing))
    stacked.model.provenance = _provenance(stacked, data)
    records = {name: member.record for name, member in stacked.members.items()}
    warnings = [f"{name}: {text}" for name, own in records.items() for text in own.warnings]
    if len(rows) < _ROWS_PER_MEMBER * (len(posts) - 1):
        warnings.append(
            f"{len(rows)} rows are few for weighing {len(posts)} posteriors, so the shares are "
            f"noisy. Hold out at least {_ROWS_PER_MEMBER * (len(posts) - 1)}."
        )
        warn(warnings[-1])
    stacked.record = Record(
        method="stack",
        settings={"type": "stack", "posts": {n: own.settings for n, own in records.items()}},
        learned={"shares": shares},
        seed=int(seed),
        num_data=len(rows),
        data_digest=digest_of(rows),
        num_parameters=sum(own.num_parameters for own in records.values()),
        seconds=sum(own.seconds for own in records.values()) + time.perf_counter() - started,
        gradient_steps=sum(own.gradient_steps for own in records.values()),
        warnings=tuple(warnings),
    )
    return stacked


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


def _provenance(stacked: StackedPosterior, data: Any) -> Provenance:
    unknown = Provenance((Exposure("A member", doubt="it has no record of the rows that it saw"),))
    known = [member.model.provenance or unknown for member in stacked.members.values()]
    return Provenance(
        tuple(seen for own in known for seen in own.prior),
        (*(seen for own in known for seen in own.posterior), *exposures(stacked, data)),
    )


def _traits(post: Posterior) -> dict[str, Any]:
    """Return what members must share, under the words that an error uses."""
    preprocessing = post.preprocessing
    return {
        "use of preprocessing": preprocessing is not None,
        "classes": None if preprocessing is None else preprocessing.classes,
        "shape of a row's targets": tuple(post.target_shape),
        "device": str(post.model.network.device),
    }


def _check_alike(traits: Mapping[str, Mapping[str, Any]], name: str) -> None:
    first = next(iter(traits))
    for trait, value in traits[name].items():
        if value != traits[first][trait]:
            raise IncompatibleError(
                f"{first!r} and {name!r} cannot be stacked, since they differ in the {trait}: "
                f"{traits[first][trait]} and {value}. Fit both to data of one form."
            )
