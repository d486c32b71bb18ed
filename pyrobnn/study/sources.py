"""The rows of a study, as a worker loads them and as a model is fed them."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.study import timm_net
from pyrobnn.study.cache import fingerprint, key, stored
from pyrobnn.study.datasets import Data, Pair, Split, load_split
from pyrobnn.study.model import Model


@dataclass(frozen=True, eq=False)
class Source:
    """One split of a data set as a worker can load it, with hashes of what it holds.

    Attributes:
        num_rows: The number of training rows.
        fit_key: Covers the training and validation rows, and how they are fed to a network.
        test_key: Covers the test rows and the OOD sets.
    """

    data: Data
    split: int
    folder: Path | None
    num_rows: int
    fit_key: str
    test_key: str

    @classmethod
    def of(cls, data: Data, split: int, folder: Path | None, loaded: Split) -> "Source":
        """Describe `loaded`, which `load_split(data, split, folder)` returned."""
        fitted = fingerprint((loaded.train, loaded.valid))
        tested = fingerprint((loaded.test, *loaded.ood.values()))
        fit_key = key(fitted, loaded.preprocessing, data.augment)
        return cls(
            data, split, folder, len(loaded.train[1]), fit_key, key(tested, list(loaded.ood))
        )

    def load(self, model: Model, cache: Path) -> Split:
        """Return the rows themselves, as `model` takes them."""
        if model.net["type"] != timm_net.TIMM:
            return self._load()
        return self._encode(model.net["name"], model.net.get("start"), cache)

    @functools.lru_cache(maxsize=1)  # noqa: B019 (one split stays loaded, on purpose)
    def _load(self) -> Split:
        return load_split(self.data, self.split, self.folder)

    @functools.lru_cache(maxsize=2)  # noqa: B019 (the source task's and the target's)
    def _encode(self, name: str, start: str | None, cache: Path) -> Split:
        def encode(x: Tensor) -> Tensor:
            def write(path: Path) -> None:
                save_file({"x": timm_net.encode(x, name, start).contiguous()}, path)

            if start is None:
                return timm_net.encode(x, name)
            path = cache / "features" / f"{key(fingerprint(x), name, start)}.safetensors"
            return load_file(stored(path, write))["x"]

        split = self._load()
        train, valid, test = split.train, split.valid, split.test
        return dataclasses.replace(
            split,
            train=(encode(train[0]), train[1]),
            valid=valid and (encode(valid[0]), valid[1]),
            test=(encode(test[0]), test[1]),
            ood={title: encode(x) for title, x in split.ood.items()},
        )


def permuted(rows: Pair, task: int, split: int) -> Pair:
    """Return images with their pixels in the order of a task. Task 0 has them as they are."""
    x, y = rows
    if task == 0:
        return rows
    order = torch.randperm(x[0, 0].numel(), generator=seeds.generator(split, "pixels", task))
    return x.flatten(2)[..., order].reshape(x.shape), y
