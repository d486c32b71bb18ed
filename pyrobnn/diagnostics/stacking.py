"""Weigh posteriors by how well their mixture predicts held-out rows."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrobnn.data.rows.provenance import Exposure, Provenance
from pyrobnn.data.rows.rows import Rows, digest_of
from pyrobnn.diagnostics.comparison import check_posts
from pyrobnn.diagnostics.held_out import held_out, kept_rows, read_once
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.errors import IncompatibleError, SettingError, warn
from pyrobnn.inference.provenance import NO_RECORD
from pyrobnn.posterior import Posterior, Record
from pyrobnn.posterior.exposures import exposure_to
from pyrobnn.posterior.forms.stacked import StackedPosterior
from pyrobnn.posterior.shares import best_shares

_ROWS_PER_MEMBER = 10


def stack(
    posts: Mapping[str, Posterior], data: Any, *, train: Any = None, seed: int = 0
) -> StackedPosterior:
    """Return the mixture of posteriors that has the best log score on held-out rows.

    The shares w maximise Σ_i log Σ_k w_k p_k(y_i | x_i) over the simplex. Unlike averaging by
    evidence, that does not assume that one of the models is true.

    Args:
        posts: Posteriors for the same inputs and targets, by name. They may differ in method,
            prior, likelihood and network.
        data: Rows that none was fitted to. Any that one is known to have seen are left out, with
            a warning. Judge the result on yet others.
        train: The training rows, to check `data` against for members that were saved without
            `row_hashes`.
        seed: For predictions that draw at random.

    Raises:
        DataError: If no row of `data` is new to every member.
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
    data = read_once(posts.values(), data)
    screening = held_out(posts, data, "the shares would go to whatever overfits most", train)
    for name, post in posts.items():
        x, y = screening.select(*post.observed(data))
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
    rows = kept_rows(stacked, data, screening)
    stacked.model.provenance = _provenance(stacked, rows)
    records = {name: member.record for name, member in stacked.members.items()}
    warnings = [f"{name}: {text}" for name, record in records.items() for text in record.warnings]
    if len(rows) < _ROWS_PER_MEMBER * (len(posts) - 1):
        warnings.append(
            f"{len(rows)} rows are few for weighing {len(posts)} posteriors, so the shares are "
            f"noisy. Hold out at least {_ROWS_PER_MEMBER * (len(posts) - 1)}."
        )
        warn(warnings[-1])
    stacked.record = Record(
        method="stack",
        settings={"type": "stack", "posts": {n: record.settings for n, record in records.items()}},
        learned={"shares": shares},
        seed=int(seed),
        num_data=len(rows),
        data_digest=digest_of(rows),
        num_parameters=sum(record.num_parameters for record in records.values()),
        seconds=sum(record.seconds for record in records.values()) + time.perf_counter() - started,
        gradient_steps=sum(record.gradient_steps for record in records.values()),
        notes=tuple(screening.sentences()),
        warnings=tuple(warnings),
    )
    return stacked


def _provenance(stacked: StackedPosterior, rows: Rows) -> Provenance:
    unknown = Provenance((Exposure("A member", doubt=f"it {NO_RECORD}"),))
    known = [member.model.provenance or unknown for member in stacked.members.values()]
    return Provenance(
        tuple(seen for provenance in known for seen in provenance.prior),
        (
            *(seen for provenance in known for seen in provenance.posterior),
            *exposure_to(rows, stacked.preprocessing),
        ),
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
