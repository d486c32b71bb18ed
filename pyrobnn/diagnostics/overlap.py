"""Whether new rows that equal old ones are the same observations, or equal by chance.

Rows with few possible values recur in any honest split, and leaving those out would score the rare
rows alone. So matches count only where there are more of them than the rows' own repeats explain.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyrobnn.arviz_compat import Array
from pyrobnn.data.rows.provenance import Exposure

_FALSE_ALARMS = 1e-4
_MOST_CHANCE = 0.05  # the share of new rows that may be lost along with the seen ones


class Overlap(NamedTuple):
    """What some rows have in common with those of a fit.

    Attributes:
        matches: Which rows equal one of the fit's, (rows,).
        seen: Whether they are too many for chance.
        separable: Whether so few would match by chance that the others are a fair sample.
    """

    matches: Array
    seen: bool
    separable: bool


def overlap(hashes: Tensor, exposure: Exposure) -> Overlap:
    """Compare the (2, rows) result of `row_hashes` with an exposure whose rows are known."""
    assert exposure.rows is not None
    inputs = _compare(hashes[0].numpy(), exposure.rows.cpu().numpy())
    if exposure.labelled is None:
        return inputs
    new, old = hashes[1].numpy(), exposure.labelled.cpu().numpy()
    if np.array_equal(np.sort(new), old):
        return Overlap(np.ones(len(new), bool), True, True)
    labelled = _compare(new, old)
    # Old inputs with new targets are new measurements. But an earlier fit may have had the same
    # targets in other units, so there the inputs alone decide.
    if inputs.seen and (labelled.seen or exposure.part):
        return inputs if inputs.separable or not labelled.seen else labelled
    return labelled


def _compare(new: Array, old: Array) -> Overlap:
    """Tell whether the matches between m new and n old hashes are too many for chance.

    Where no row repeats on either side, any match is. Otherwise one of two tests must say so:

    - In a random split, a value that occurs twice in all falls on both sides with probability
      2nm / ((n + m)(n + m − 1)). A row that was used twice always does.
    - Copies among the old rows escape that. But whatever the K distinct old rows are, a fresh one
      is among them with probability at most √(K · c), by Cauchy and Schwarz, where c is the chance
      that two new rows are equal.
    """
    from scipy.special import bdtrc

    (olds, old_counts), (news, new_counts) = (np.unique(h, return_counts=True) for h in (old, new))
    _, in_old, in_new = np.intersect1d(olds, news, assume_unique=True, return_indices=True)
    matches, repeats = np.isin(new, olds), int(old_counts[old_counts > 1].sum())
    equal_pairs = int((new_counts * (new_counts - 1)).sum()) // 2
    if not len(in_old) or not (repeats or equal_pairs):
        return Overlap(matches, bool(len(in_old)), True)

    split = int((old_counts[in_old] + new_counts[in_new] == 2).sum())
    unsplit = int((np.delete(old_counts, in_old) == 2).sum())
    unsplit += int((np.delete(new_counts, in_new) == 2).sum())
    apart = len(old) * len(new) / math.comb(len(old) + len(new), 2)
    # This is a generous limit on c: far above the count, even where that is zero.
    collision = (math.sqrt(equal_pairs) + 3) ** 2 / max(1, math.comb(len(new), 2))
    tails = (
        bdtrc(split - 1, split + unsplit, apart),
        bdtrc(len(in_old) - 1, len(new), min(1.0, math.sqrt(len(olds) * collision))),
    )
    separable = repeats <= max(2, _MOST_CHANCE * len(old))  # Good and Turing's estimate
    return Overlap(matches, bool(min(tails) < _FALSE_ALARMS), separable)
