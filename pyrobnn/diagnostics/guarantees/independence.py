"""Whether all that a PAC-Bayes bound takes as fixed is independent of the rows that it is on."""

import torch
from torch import Tensor

from pyrobnn.data.rows.provenance import Exposure
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.provenance import ONLY_ENCODED
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.exposures import exposure_to

_REMEDY = (
    "Certify on rows that only the posterior has seen: split the data, learn the prior, any "
    "Point() weights, batch statistics and preprocessing on one part, and fit on the other."
)
_WITHHELD = "the hashes of its rows were left out of a saved file"
_KEEP_HASHES = (
    "To have that checked, save this posterior, and any that its prior or preprocessing comes "
    "from, with save(path, row_hashes=True), or certify before saving. "
)
_MANY_REPEATS = 0.1


def check_independence(post: Posterior, rows: Rows, vouch: bool) -> list[str]:
    """Raise if the prior's side of `post` saw `rows`, or may have and `vouch` is not given.

    Returns:
        Sentences on what is taken on trust.
    """
    provenance = post.model.provenance
    unknown = Exposure("The prior", doubt="the posterior has no record of what was fitted to what")
    certified, *unstable = exposure_to(rows, post.preprocessing)
    assert certified.rows is not None
    repeats = _repeats(certified.rows)
    doubts = []
    for exposure in [unknown] if provenance is None else provenance.prior:
        reasons = [_doubt(exposure, certified, repeats)]
        reasons += [other.doubt for other in unstable if exposure.rows is not None]
        doubts += [f"{exposure.part} may have seen these rows: {why}." for why in reasons if why]
    doubts = list(dict.fromkeys(doubts))
    if doubts and not vouch:
        saved = any(_WITHHELD in doubt or ONLY_ENCODED in doubt for doubt in doubts)
        raise IncompatibleError(
            f"{' '.join(doubts)} {_KEEP_HASHES * saved}If you know that none of these rows played "
            f"a part, pass vouch=True."
        )
    notes = [f"Vouched for, though it cannot be checked. {doubt}" for doubt in doubts]
    if repeats > _MANY_REPEATS * len(rows):
        notes.append(
            f"{repeats:,} rows share their inputs with another. The bound takes all rows as "
            f"independent draws, so it is void if they are copies."
        )
    return notes


def _doubt(exposure: Exposure, certified: Exposure, repeats: int) -> str:
    """Return why `exposure` cannot be cleared, or nothing; raise if it has these rows."""
    assert certified.rows is not None
    if exposure.withheld and exposure.withheld[0] != certified.seals[0]:
        return _WITHHELD
    known = certified.rows if exposure.withheld else exposure.rows
    if known is None:
        return exposure.doubt
    seen, count = known.cpu(), len(certified.rows)
    shared = int(torch.isin(certified.rows, seen).sum())
    if not shared:
        return (
            "" if exposure.encoding == certified.encoding else "its rows had another preprocessing"
        )
    # Inputs that repeat within the rows also turn up by chance in other rows, about this often.
    if shared <= 2 * repeats * max(1, len(seen) / count) and not seen.equal(certified.rows):
        return f"{shared:,} of their inputs match, though inputs here also repeat by chance"
    some = f"all {count:,}" if shared == count else f"{shared:,} of the {count:,}"
    raise IncompatibleError(
        f"{exposure.part} saw {some} rows, so a bound on them would be void. {_REMEDY}"
    )


def _repeats(hashes: Tensor) -> int:
    counts = hashes.unique(return_counts=True)[1]
    return int(counts[counts > 1].sum())
