"""Real kills at random moments, in the middle of writes too."""

import itertools
import multiprocessing
import os
import random
import sys
import time

import pandas as pd
import pytest
import torch

import pyrobnn as pb
from pyrobnn import study
from pyrobnn.inference.runtime.checkpoints import folder
from tests.problems import regression, small_net

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]
STUDY = """
[[models]]
name = "mlp"
net = { type = "MLP", hidden = [4] }
[[data]]
source = "wine-cultivars"
[[methods]]
name = "map"
method = { type = "MAP", epochs = 200 }
[[methods]]
name = "sghmc"
method = { type = "SGHMC", num_samples = 20, warmup_steps = 2, steps_per_sample = 10, step_size = 0.01 }
"""  # noqa: E501


def fitting(method):
    def work(place):
        torch.manual_seed(0)
        model = pb.BNN(small_net(), likelihood=pb.Gaussian())
        post = pb.fit(model, regression(), method, checkpoint=place)
        return {name: value.tolist() for name, value in post.state()[1].items()}

    return work


def studying(place):
    file = place.with_name("study.toml")
    file.write_text(STUDY)
    study.run_study(study.read_study(file), place)
    return pd.read_csv(place / "results.csv")[["nll", "brier", "gradient_steps"]].to_dict()


def has_state(place):
    names = (name for _, _, files in os.walk(place) for name in files)
    return any(name.endswith(".state.safetensors") and name[0] != "." for name in names)


WORK = {
    "sghmc": fitting(
        pb.SGHMC(num_samples=40, warmup_steps=2, steps_per_sample=10, batch_size=8, num_chains=2)
    ),
    "vi": fitting(pb.VI(epochs=150, batch_size=8)),
    "study": studying,
}


@pytest.mark.parametrize(("name", "wanted"), [("sghmc", 7), ("vi", 7), ("study", 6)])
def test_twenty_kills_all_resume_to_the_uninterrupted_result(name, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_SHORTEST_WAIT", 0.01)
    monkeypatch.setattr(folder, "_WRITING_SHARE", 0.5)
    monkeypatch.setattr("pyrobnn.diagnostics.report", lambda posts, data, path, **_: path.touch())
    work, chance, kills, resumed = WORK[name], random.Random(0), 0, 0
    expected = work(tmp_path / "first")
    started = time.monotonic()
    assert work(tmp_path / "second") == expected
    duration = time.monotonic() - started
    for attempt in itertools.count():
        place = tmp_path / f"killed-{attempt}"
        for turn in range(3):
            child = multiprocessing.get_context("fork").Process(target=work, args=(place,))
            child.start()
            if turn or attempt:
                child.join(chance.uniform(0.1, 0.6) * duration)
            while not (turn or attempt or has_state(place)) and child.is_alive():
                child.join(0.002)  # so that one kill is sure to leave a checkpoint
            child.kill()
            child.join()
            assert child.exitcode in (0, -9)
            kills, resumed = kills + (child.exitcode == -9), resumed + has_state(place)
        assert work(place) == expected
        if kills >= wanted and resumed:
            break
        assert attempt < 20, "no kill left a checkpoint to resume from"
