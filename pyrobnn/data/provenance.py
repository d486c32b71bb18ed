"""Which rows the parts of a fit have seen, so that a void certificate can be refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.inputs import Inputs, named_parts, num_rows

_CHUNK = 2**16  # entries hashed at once


@dataclass(frozen=True, eq=False)
class Exposure:
    """Rows that some part of a fit depends on.

    Attributes:
        part: What depends on them, as the subject of a sentence.
        rows: Their `fingerprints`, or `None` if they are unknown.
        encoding: Names the preprocessing that they went through. Only equal ones compare.
        doubt: If the rows are unknown, why.
    """

    part: str
    rows: Tensor | None = None
    encoding: str = ""
    doubt: str = ""


@dataclass(frozen=True, eq=False)
class Provenance:
    """All that a posterior depends on.

    Attributes:
        prior: What its prior, point weights, buffers and preprocessing saw. A PAC-Bayes bound
            holds only on other rows.
        posterior: What its random weights saw besides. A prior made from it has seen both.
    """

    prior: tuple[Exposure, ...] = ()
    posterior: tuple[Exposure, ...] = ()

    def declaration(self) -> dict[str, Any]:
        """Return JSON values and tensors, which `from_declaration` reads."""
        return {key: [dict(vars(one)) for one in some] for key, some in vars(self).items()}

    @classmethod
    def from_declaration(cls, declared: Mapping[str, Any] | None) -> "Provenance | None":
        """Reverse `declaration`."""
        if declared is None:
            return None
        return cls(**{key: tuple(Exposure(**e) for e in some) for key, some in declared.items()})


def fingerprints(batches: Iterable[Inputs]) -> Tensor:
    """Hash every entry of each row's inputs into 64 bits; return them sorted, (rows,).

    Targets play no part, since a row is the same row under another label. Nor do the float type,
    the row's shape or zeros at its end, such as padding.
    """
    return torch.from_numpy(np.sort(np.concatenate([_hash(x) for x in batches]).view(np.int64)))


def _hash(x: Inputs) -> np.ndarray:
    hashes = np.zeros(num_rows(x), dtype=np.uint64)
    for index, (_, part) in enumerate(sorted(named_parts(x).items())):
        flat = part.detach().reshape(len(part), -1)
        factors = _odd_numbers(flat.shape[1], index)
        step = max(1, _CHUNK // max(1, flat.shape[1]))
        for at in range(0, len(flat), step):
            # Adding zero copies, and turns -0.0 into 0.0.
            bits = (flat[at : at + step].float().cpu().numpy() + np.float32(0)).view(np.uint32)
            bits ^= bits >> 16  # round numbers end in zeros, which a product would keep
            hashes[at : at + step] += np.einsum("ij,j->i", bits, factors)
    return hashes


def _odd_numbers(count: int, stream: int) -> np.ndarray:
    """Return scrambled odd numbers (SplitMix64), the same in every version of NumPy."""
    state = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (stream << 40))) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state ^ (state >> np.uint64(31))) | np.uint64(1)
