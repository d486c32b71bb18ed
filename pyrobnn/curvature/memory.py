"""How much work to take on at once."""

import math

import torch


def budget(device: torch.device) -> int:
    """Return the bytes that one step's temporaries should take.

    A CPU is fastest while they stay near its cache; an accelerator wants large steps.
    """
    return 2**26 if device.type == "cpu" else 2**30


def slices(total: int, item_bytes: float, limit: float) -> list[slice]:
    """Cut `total` items into the fewest even runs of at most `limit` bytes, or of one item."""
    count = max(1, math.ceil(total / max(1, int(limit // max(1, item_bytes)))))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]
