"""Which rows the parts of a fit have seen, for certificates and held-out scores."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import Inputs, hashable, named_parts, num_rows

_CHUNK = 2**16  # entries hashed at once
_SEAL_BYTES = 4
_FEWEST_SEALED = 8  # the seal of a smaller set would be a trace of its rows
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Exposure:
    """Rows that some part of a fit depends on.

    Attributes:
        part: What depends on them, as the subject of a sentence; empty for a fit's own rows.
        rows: Their `fingerprints`, or `None` if they are unknown or withheld.
        encoding: Names the preprocessing that they went through. Only equal ones compare.
        doubt: If the rows are unknown, why.
        labelled: The hashes of inputs and targets together, sorted, if they are known.
        withheld: If the hashes were left out of a file, the `seals` of the whole sets, or -1.
    """

    part: str
    rows: Tensor | None = None
    encoding: str = ""
    doubt: str = ""
    labelled: Tensor | None = None
    withheld: tuple[int, ...] = ()

    @property
    def seals(self) -> tuple[int, ...]:
        """A number for `rows` and one for `labelled`, which recognise only the whole set."""
        known = (hashes for hashes in (self.rows, self.labelled) if hashes is not None)
        return self.withheld or tuple(_seal(h.cpu().numpy().astype("<i8").data) for h in known)

    def without_hashes(self) -> "Exposure":
        """Return what may be written to a file."""
        few = self.rows is not None and len(self.rows) < _FEWEST_SEALED
        return replace(self, rows=None, labelled=None, withheld=(-1,) if few else self.seals)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.without_hashes())  # a pickle is a saved file too

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exposure":
        return self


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

    def without_hashes(self) -> "Provenance":
        """Return what may be written to a file."""
        sides = (self.prior, self.posterior)
        return Provenance(*(tuple(one.without_hashes() for one in side) for side in sides))

    def declaration(self) -> dict[str, Any]:
        """Return JSON values and tensors, which `from_declaration` reads."""
        return {key: [dict(vars(one)) for one in some] for key, some in vars(self).items()}

    @classmethod
    def from_declaration(cls, declared: Mapping[str, Any]) -> "Provenance":
        """Reverse `declaration`."""

        def read(fields: Mapping[str, Any]) -> Exposure:
            return Exposure(**{**fields, "withheld": tuple(fields.get("withheld", ()))})

        return cls(**{key: tuple(map(read, some)) for key, some in declared.items()})


def seal(total: int) -> int:
    """Turn a sum of 64-bit row hashes into 32 bits that do not add up; keep what is sealed already.

    The sums of two sets that differ by one row would differ by that row's hash.
    """
    return total if total < 256**_SEAL_BYTES else _seal(total.to_bytes(8, "little"))


def _seal(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:_SEAL_BYTES], "little")


def fingerprints(batches: Iterable[Inputs]) -> Tensor:
    """Hash every entry of each row's inputs into 64 bits; return them sorted, (rows,).

    Targets play no part, since a row is the same row under another label. Nor do the float type,
    the row's shape or zeros at its end, such as padding.
    """
    return torch.from_numpy(
        np.sort(np.concatenate([input_hashes(x) for x in batches]).view(np.int64))
    )


def row_hashes(batches: Iterable[tuple[Inputs, Tensor]]) -> Tensor:
    """Return each row's fingerprint and its hash with the targets, unsorted, (2, rows)."""
    parts = []
    for x, y in batches:
        inputs = input_hashes(x)
        parts.append(
            np.stack([inputs, (inputs ^ (inputs >> np.uint64(29))) * _MIXER + input_hashes(y)])
        )
    return torch.from_numpy(np.concatenate(parts, 1).view(np.int64))


def input_hashes(x: Inputs) -> np.ndarray:
    """Return the `fingerprints` of one batch, in its order."""
    hashes = np.zeros(num_rows(x), dtype=np.uint64)
    for index, (_, part) in enumerate(sorted(named_parts(hashable(x)).items())):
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
    state = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (stream << 40))) * _MIXER
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state ^ (state >> np.uint64(31))) | np.uint64(1)
