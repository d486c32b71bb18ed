"""Random streams that depend on a seed and a purpose, and leave the global state alone."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *purpose: int | str) -> int:
    """Hash a seed and a purpose into a new seed, so that (0, chain 1) is not (1, chain 0)."""
    digest = hashlib.sha256("/".join(map(str, (int(seed), *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def generator(
    seed: int, *purpose: int | str, device: torch.device | str = "cpu"
) -> torch.Generator:
    """Return a generator on `device` for the stream that `derive` names."""
    return torch.Generator(device=device).manual_seed(derive(seed, *purpose))


@contextmanager
def seeded(seed: int, *purpose: int | str) -> Iterator[None]:
    """Seed the global streams of torch, NumPy and Python for a block, then put them back.

    Code that takes no generator needs this: Pyro, initialisers, dropout and augmentation.
    """
    value = derive(seed, *purpose)
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=devices):
            torch.default_generator.manual_seed(value)
            if devices:
                torch.cuda.manual_seed_all(value)
            random.seed(value)
            np.random.seed(value % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
