"""Public data sets by name, from the user's data folder, scikit-learn or torchvision."""

import gzip
import os
import re
import tempfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrobnn.data.tables.reading.table import Table, TableOptions, read_table
from pyrobnn.errors import DataError
from pyrobnn.seeds import derive

UCI = ("concrete", "energy", "yacht", "wine")
_SKLEARN = {  # name: (loader, name of the target)
    "diabetes": ("load_diabetes", "progression"),
    "breast-cancer": ("load_breast_cancer", "diagnosis"),
    "wine-cultivars": ("load_wine", "cultivar"),
    "digits": ("load_digits", "digit"),
}
SINUSOID, BEIJING, SST2 = "sinusoid", "beijing-pm25", "sst2"
TABLES = (*UCI, *_SKLEARN, SINUSOID, BEIJING, SST2)
PYTHON_DOCS = "python-docs"
IMAGES = ("mnist", "fashion-mnist", "notmnist", "cifar10-subset", "cifar10")

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
_SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's dataset-* packages install
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error)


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
    if name == SINUSOID:
        return _sinusoid()
    if name == BEIJING:
        return _beijing(_find(folder, f"{BEIJING}.csv.gz"))
    if name == SST2:
        return _sst2(folder)
    from sklearn import datasets

    loader, target = _SKLEARN[name]
    raw = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, loader)(as_frame=True, **raw)
    y = bunch.target.rename(target)
    if "target_names" not in bunch:
        return Table(bunch.data, y, "regression")
    return Table(bunch.data, y.map(dict(enumerate(bunch.target_names.tolist()))), "classification")


def own_parts(table: Table) -> dict[str, np.ndarray]:
    """Return the row numbers of "train", "test" and any "valid" of the sinusoid or SST-2."""
    part = table.x.index.get_level_values("part")
    return {name: np.flatnonzero(part == name) for name in part.unique()}


def python_sentences() -> list[str]:
    """Return the plain sentences of the language reference that ships with Python for `help`."""
    from pydoc_data.topics import topics

    paragraphs = (p for text in topics.values() for p in text.split("\n\n") if p[:1].isupper())
    sentences = (s for p in paragraphs for s in re.split(r"(?<=\.) ", " ".join(p.split())))
    return sorted({s for s in sentences if re.fullmatch(r"[A-Z][a-zA-Z ,;’-]{30,}\.", s)})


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


def _sinusoid() -> Table:
    """Draw the curve of Blundell et al. (2015), with test inputs beyond the training range."""
    random, parts = np.random.default_rng(derive(0, SINUSOID)), {}
    for part, (low, high, count) in {
        "train": (-0.1, 0.6, 1024),
        "test": (-0.25, 0.85, 2048),
    }.items():
        x = random.uniform(low, high, count)
        moved = x + random.normal(0, 0.02, count)
        y = moved + 0.3 * np.sin(2 * np.pi * moved) + 0.3 * np.sin(4 * np.pi * moved)
        parts[part] = pd.DataFrame({"x": x, "y": y})
    frame = pd.concat(parts, names=["part", "row"])
    return Table(frame[["x"]], frame["y"], "regression")


def _beijing(path: Path) -> Table:
    """Read the hours that have a PM2.5 reading, with their time, season and time of day."""
    weather = ["DEWP", "TEMP", "PRES", "cbwd", "Iws", "Is", "Ir"]
    clock = ["year", "month", "day", "hour"]
    try:
        frame = pd.read_csv(path, usecols=[*clock, *weather, "pm2.5"]).dropna()
        time = pd.to_datetime(frame[clock])
    except _UNREADABLE as error:
        raise DataError(f"{path} is not the Beijing PM2.5 table: {error}") from None
    angle = 2 * np.pi * frame["hour"] / 24
    season = np.array(["winter", "spring", "summer", "autumn"])[time.dt.month % 12 // 3]
    x = frame[weather].assign(
        hour_sin=np.sin(angle), hour_cos=np.cos(angle), time=time, season=season
    )
    return Table(x, frame["pm2.5"], "regression")


def _sst2(folder: Path | None) -> Table:
    parts = {}
    for part, stem in {"train": "train", "valid": "dev", "test": "test"}.items():
        path = _find(folder, f"{SST2}/{stem}.tsv.gz")
        try:
            lines = gzip.decompress(path.read_bytes()).decode("utf-8-sig").splitlines()
            rows = [line.split("\t") for line in lines if line]
            labelled = [(text, {"0": "negative", "1": "positive"}[mark]) for text, mark in rows]
        except (*_UNREADABLE, KeyError) as error:
            raise DataError(
                f"Each line of {path} must be a text, a tab, and 0 or 1: {error}"
            ) from None
        parts[part] = pd.DataFrame(labelled, columns=["sentence", "sentiment"])
    frame = pd.concat(parts, names=["part", "row"])
    return Table(frame[["sentence"]], frame["sentiment"], "classification")


def _joined(train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> Images:
    return Images(torch.cat([train[0], test[0]]), torch.cat([train[1], test[1]]), len(train[1]))


def _idx_pair(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    x, y = _idx(folder / f"{part}-images-idx3-ubyte"), _idx(folder / f"{part}-labels-idx1-ubyte")
    if x.ndim != 3 or y.shape != x.shape[:1]:
        raise DataError(f"{folder} has images {tuple(x.shape)} but labels {tuple(y.shape)}.")
    return x[:, None], y.long()


def _idx(path: Path) -> Tensor:
    """Read an IDX file, plain or gzipped."""
    from torchvision.datasets import mnist, utils

    try:
        with tempfile.TemporaryDirectory() as folder:
            if not path.exists():
                utils.extract_archive(f"{path}.gz", folder)
            plain = path if path.exists() else Path(folder, path.name)
            return mnist.read_sn3_pascalvincent_tensor(str(plain))
    except (*_UNREADABLE, AssertionError, KeyError, RuntimeError) as error:
        raise DataError(f"Cannot read {path}[.gz] as an IDX file: {error}") from None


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

    parts, folder = [], root / _TORCHVISION[name]
    for train in (True, False):
        try:
            dataset = getattr(datasets, _TORCHVISION[name])(root, train=train, download=True)
        except (OSError, RuntimeError) as error:
            with suppress(OSError):  # torchvision makes these first, and only empty ones go
                (folder / "raw").rmdir()
                folder.rmdir()
            files = "cifar-10-batches-py/" if name == "cifar10" else f"four IDX files in {name}/"
            raise DataError(
                f"{name} is not in the data folder, and torchvision could not download it into "
                f"{root}: {str(error).strip()}. Point --data or PYROBNN_DATA at a folder that "
                f"holds {files}."
            ) from None
        x = torch.as_tensor(dataset.data)
        parts.append(
            (x[:, None] if x.ndim == 3 else x.movedim(3, 1), torch.as_tensor(dataset.targets))
        )
    return _joined(*parts)
