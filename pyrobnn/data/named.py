"""Public data sets by name, from the user's data folder, scikit-learn or torchvision."""

import gzip
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.tables import Table, TableOptions, read_table
from pyrobnn.errors import DataError

UCI = ("concrete", "energy", "yacht", "wine")
_SKLEARN = {  # name: (loader, name of the target)
    "diabetes": ("load_diabetes", "progression"),
    "breast-cancer": ("load_breast_cancer", "diagnosis"),
    "wine-cultivars": ("load_wine", "cultivar"),
    "digits": ("load_digits", "digit"),
}
TABLES = (*UCI, *_SKLEARN)
IMAGES = ("mnist", "fashion-mnist", "notmnist", "cifar10-subset", "cifar10")

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
_SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's dataset-* packages install


@dataclass(frozen=True)
class Images:
    """uint8 images (N, C, H, W) and int64 labels (N,). The first `num_train` rows are to train."""

    x: Tensor
    y: Tensor
    num_train: int


def data_folder(given: Path | None) -> Path | None:
    """Return `given`, else the folder that PYROBNN_DATA names, else None."""
    folder = given or os.environ.get("PYROBNN_DATA")
    if folder and not Path(folder).is_dir():
        raise DataError(f"The data folder {folder} does not exist; check --data or PYROBNN_DATA.")
    return Path(folder).resolve() if folder else None


def named_table(name: str, folder: Path | None) -> Table:
    """Load one of `TABLES`."""
    if name in UCI:
        table = read_table(_find(folder, f"uci/{name}.csv"), None, TableOptions(task="regression"))
        return Table(table.x, table.y, table.task)
    from sklearn import datasets

    loader, target = _SKLEARN[name]
    raw = {"scaled": False} if name == "diabetes" else {}
    found = getattr(datasets, loader)(as_frame=True, **raw)
    y = found.target.rename(target)
    if "target_names" not in found:
        return Table(found.data, y, "regression")
    return Table(found.data, y.map(dict(enumerate(found.target_names.tolist()))), "classification")


def standard_test_rows(name: str, split: int, num_rows: int, folder: Path | None) -> np.ndarray:
    """Return the test rows of a UCI set's standard split (Hernández-Lobato and Adams, 2015)."""
    path = _find(folder, f"uci/{name}.test-rows.txt")
    lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    if split >= len(lines):
        raise DataError(f"{path} has the splits 0 to {len(lines) - 1}, but no split {split}.")
    words = lines[split].split()
    if not words or not all(word.isdecimal() and int(word) < num_rows for word in words):
        raise DataError(f"Line {split + 1} of {path} must list row numbers below {num_rows}.")
    return np.array(words, dtype=np.int64)


def named_images(name: str, folder: Path | None) -> Images:
    """Load one of `IMAGES`. torchvision downloads those that it has and no local folder does."""
    if name == "cifar10-subset":
        return _zipped(_find(folder, "cifar10-subset.zip", "For the whole set, name 'cifar10'."))
    if name == "notmnist":
        x, y = _idx_pair(_find(folder, name), "t10k")
        return Images(x, y, len(y) * 4 // 5)
    for root in filter(None, (folder, _SYSTEM_FOLDER)):
        if any((root / name).glob("train-images-idx3-ubyte*")):
            return _joined(_idx_pair(root / name, "train"), _idx_pair(root / name, "t10k"))
    return _downloaded(name, folder or Path.home() / ".cache" / "pyrobnn")


def _find(folder: Path | None, relative: str, hint: str = "") -> Path:
    if folder is None or not (folder / relative).exists():
        lack = f"{folder} has no {relative}" if folder else "No data folder is set"
        remedy = f"Point --data or PYROBNN_DATA at a folder that holds {relative}."
        raise DataError(f"{lack}. {remedy} {hint}".strip())
    return folder / relative


def _joined(train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> Images:
    return Images(torch.cat([train[0], test[0]]), torch.cat([train[1], test[1]]), len(train[1]))


def _idx_pair(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    x, y = _idx(folder / f"{part}-images-idx3-ubyte"), _idx(folder / f"{part}-labels-idx1-ubyte")
    if x.ndim != 3 or y.shape != x.shape[:1]:
        raise DataError(f"{folder} has images {tuple(x.shape)} but labels {tuple(y.shape)}.")
    return x[:, None], y.long()


def _idx(path: Path) -> Tensor:
    """Read an IDX file of bytes, plain or gzipped."""
    try:
        packed = path.with_suffix(".gz")
        content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        if content[:3] != b"\x00\x00\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return torch.tensor(
            np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
        )
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise DataError(f"Cannot read {path}[.gz]: {error}") from None


def _zipped(path: Path) -> Images:
    """Read train/<class>/*.jpg and test/<class>/*.jpg, numbering the classes alphabetically."""
    from PIL import Image

    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(n.split("/") for n in archive.namelist() if n.endswith(".jpg"))
            classes = sorted({name[1] for name in names})
            parts = []
            for part in ("train", "test"):
                chosen = [name for name in names if name[0] == part]
                files = (archive.open("/".join(name)) for name in chosen)
                pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
                labels = torch.tensor([classes.index(name[1]) for name in chosen])
                parts.append((torch.tensor(pixels).movedim(3, 1), labels))
    except (OSError, ValueError, IndexError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} must hold train/<class>/*.jpg and test/...: {error}") from None
    return _joined(*parts)


def _downloaded(name: str, root: Path) -> Images:
    from torchvision import datasets

    parts = []
    for train in (True, False):
        try:
            found = getattr(datasets, _TORCHVISION[name])(root, train=train, download=True)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"{name} is not in the data folder, and torchvision could not download it into "
                f"{root}: {error}. Point --data or PYROBNN_DATA at a folder that holds it."
            ) from None
        x = torch.as_tensor(found.data)
        parts.append(
            (x[:, None] if x.ndim == 3 else x.movedim(3, 1), torch.as_tensor(found.targets))
        )
    return _joined(*parts)
