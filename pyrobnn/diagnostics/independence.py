"""Whether all that a PAC-Bayes bound takes as fixed is independent of the rows that it is on."""

import torch
from torch import Tensor

from pyrobnn.data.provenance import Exposure
from pyrobnn.data.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.provenance import exposure_to
from pyrobnn.posterior import Posterior

_REMEDY = (
    "Certify on rows that only the posterior has seen: split the data, learn the prior, any "
    "Point() weights, batch statistics and preprocessing on one part, and fit on the other."
)
_MANY_REPEATS = 0.1


def check_independence(post: Posterior, rows: Rows, vouch: bool) -> list[str]:
    """Raise if the prior's side of `post` saw `rows`, or may have and `vouch` is not given.

    Returns:
        Sentences on what is taken on trust.
    """
    provenance = post.model.provenance
    unknown = Exposure("The prior", doubt="the posterior has no record of what was fitted to what")
    own, *unstable = exposure_to(rows, post.preprocessing)
    assert own.rows is not None
    repeats = _repeats(own.rows)
    doubts = []
    for exposure in [unknown] if provenance is None else provenance.prior:
        reasons = [_doubt(exposure, own, repeats)]
        reasons += [found.doubt for found in unstable if exposure.rows is not None]
        doubts += [f"{exposure.part} may have seen these rows: {why}." for why in reasons if why]
    doubts = list(dict.fromkeys(doubts))
    if doubts and not vouch:
        raise IncompatibleError(
            f"{' '.join(doubts)} If you know that none of these rows played a part, pass "
            f"vouch=True."
        )
    notes = [f"Vouched for, though it cannot be checked. {doubt}" for doubt in doubts]
    if repeats > _MANY_REPEATS * len(rows):
        notes.append(
            f"{repeats:,} rows share their inputs with another. The bound takes all rows as "
            f"independent draws, so it is void if they are copies."
        )
    return notes


def _doubt(exposure: Exposure, own: Exposure, repeats: int) -> str:
    """Return why `exposure` cannot be cleared, or nothing; raise if it has these rows."""
    assert own.rows is not None
    if exposure.rows is None:
        return exposure.doubt
    seen, count = exposure.rows.cpu(), len(own.rows)
    shared = int(torch.isin(own.rows, seen).sum())
    if not shared:
        return "" if exposure.encoding == own.encoding else "its rows had another preprocessing"
    # Inputs that repeat within the rows also turn up by chance in other rows, about this often.
    if shared <= 2 * repeats * max(1, len(seen) / count) and not seen.equal(own.rows):
        return f"{shared:,} of their inputs match, though inputs here also repeat by chance"
    some = f"all {count:,}" if shared == count else f"{shared:,} of the {count:,}"
    raise IncompatibleError(
        f"{exposure.part} saw {some} rows, so a bound on them would be void. {_REMEDY}"
    )


def _repeats(hashes: Tensor) -> int:
    counts = hashes.unique(return_counts=True)[1]
    return int(counts[counts > 1].sum())
