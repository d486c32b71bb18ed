"""The fingerprints by which a posterior recognises rows that it has seen."""

import hashlib
from dataclasses import fields

import torch

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import take
from pyrobnn.data.rows.provenance import Exposure, fingerprints, row_hashes
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.preprocessing import Preprocessing

_NAMED_FIELDS = "name kind shifts scales categories cycles flags_gaps reason max_tokens"
AUGMENTED = "a dataset changes its rows at random, so they cannot be recognised"  # files hold this


def exposure_to(rows: Rows, preprocessing: Preprocessing | None) -> list[Exposure]:
    """Return the fingerprints of these rows, with a doubt if they change from read to read."""
    inputs, labelled = row_hashes(rows.batches(rows.pass_size())).sort().values
    exposures = [Exposure("", inputs, encoding_of(preprocessing), labelled=labelled)]
    if not rows.in_memory and _changes(rows):
        exposures.append(Exposure("", doubt=AUGMENTED))
    return exposures


def _changes(rows: Rows) -> bool:
    """Read some rows twice in a batch, under two seeds: a loader's workers start each pass anew."""
    count, reads = min(len(rows), 16), []
    twice = rows.subset(torch.arange(count).repeat(2))
    for seed in range(2):
        with seeds.seeded(seed, "reads"):
            x = next(twice.batches(2 * count))[0]
        reads += [fingerprints([take(x, half)]) for half in (slice(count), slice(count, None))]
    return not all(read.equal(reads[0]) for read in reads)


def encoding_of(preprocessing: Preprocessing | None) -> str:
    """Return a name that equal preprocessings share."""
    if preprocessing is None:
        return ""
    # Saved files hold the name, so a field that a column gains later counts only if it is set.
    always, texts = _NAMED_FIELDS.split(), []
    for column in preprocessing.columns:
        later = [f.name for f in fields(column) if getattr(column, f.name) != f.default]
        settings = (f"{name}={getattr(column, name)!r}" for name in dict.fromkeys(always + later))
        texts.append(f"Column({', '.join(settings)})")
    text = f"({', '.join(texts)}{',' * (len(texts) == 1)})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
