"""Fixtures that every test folder shares."""

import gc
import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection would search all that torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def data_dir():
    """The folder of public data sets: PYROBNN_DATA, or shared/data beside the checkout."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PYROBNN_DATA", beside))
    if not (folder / "uci").is_dir():
        pytest.skip("needs the public data sets; point PYROBNN_DATA at their folder")
    return folder
