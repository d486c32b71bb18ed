"""Small image sets in the layout of a data folder."""

import gzip

import numpy as np


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def write_bars(folder, seed=0, side=8):
    """Write 90 + 30 noisy images whose class, 0 to 2, is the row of a bright bar."""
    random, written = np.random.default_rng(seed), {}
    for part, count in (("train", 90), ("t10k", 30)):
        labels = np.arange(count) % 3
        images = random.integers(0, 100, (count, side, side))
        images[np.arange(count), 1 + labels] = 255
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", labels)
        written[part] = images, labels
    return written
