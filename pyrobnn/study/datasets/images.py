"""A set of images, cut, resized and standardised."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.study.datasets import named
from pyrobnn.study.datasets.sampling import choose_parts, sample
from pyrobnn.study.datasets.settings import HELD_OUT, Data
from pyrobnn.study.datasets.split import Split

_images = functools.lru_cache(maxsize=3)(named.named_images)


def split_images(data: Data, split: int, folder: Path | None) -> Split:
    images = _images(data.source, folder)
    labels, rows = images.y.numpy().astype(str), np.arange(len(images.y))
    parts = choose_parts(data, split, labels, rows[: images.num_train], rows[images.num_train :])
    classes = images.y[parts["train"]].unique()
    _, channels, height, width = images.x.shape
    height, width = data.image_size or height, data.image_size or width
    pixels = {p: _resized(images.x[r] / 255, channels, (height, width)) for p, r in parts.items()}
    for name in set(data.ood) - {HELD_OUT}:
        other = _images(name, folder)
        rows = np.arange(other.num_train, len(other.y))
        rows = sample(rows, other.y.numpy(), data.test_rows, split, "ood")
        pixels[name] = _resized(other.x[rows] / 255, channels, (height, width))
    normalization: tuple[Any, Any] = (0.0, 1.0)
    if data.normalize:
        scale, shift = torch.std_mean(pixels["train"], dim=(0, 2, 3), keepdim=True)
        normalization = shift[0], scale[0]
        pixels = {part: x.sub_(shift).div_(scale) for part, x in pixels.items()}
    pairs = {p: (pixels[p], torch.searchsorted(classes, images.y[r])) for p, r in parts.items()}
    return Split(
        train=pairs["train"],
        valid=pairs.get("valid"),
        test=pairs["test"],
        ood={name: pixels[name] for name in data.ood},
        task="classification",
        sizes={
            "in_features": channels * height * width,
            "out_features": len(classes),
            "in_channels": channels,
            "image_size": height,
            "num_classes": len(classes),
        },
        normalization=normalization,
    )


def _resized(x: Tensor, channels: int, size: tuple[int, int]) -> Tensor:
    if x.shape[1] != channels:
        x = x.mean(1, keepdim=True).repeat(1, channels, 1, 1)
    if x.shape[2:] != size:
        x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    return x
