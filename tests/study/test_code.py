"""The user's own classes in TOML files, through `--code`."""

import io
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

from pyrobnn.cli import main
from pyrobnn.inference.mcmc.any_kernel import KERNELS

EXAMPLES = Path(__file__).parents[2] / "examples"
CODE = """
from dataclasses import dataclass
from pathlib import Path

import pyro.distributions as dist
import torch
from os import system
from pyro.infer import NUTS
from torch import nn

import pyrobnn as pb

Path("ran").touch()


class Skip(nn.Module):
    def __init__(self, in_features, out_features, width=3):
        super().__init__()
        self.a = nn.Linear(in_features, width)
        self.b = nn.Linear(width + in_features, out_features)

    def forward(self, x):
        return self.b(torch.cat([self.a(x).tanh(), x], -1))


@dataclass(frozen=True)
class Heavy(pb.Prior):
    scale: float = 1.0

    def sites(self, block, like):
        entry = dist.Laplace(like.new_zeros(()), like.new_full((), self.scale))
        return [pb.Site(name, shape, entry) for name, shape in block.shapes.items()]


@dataclass(frozen=True)
class Robust(pb.Likelihood):
    scale: float = 1.0

    def distribution(self, output, values):
        return dist.Laplace(output, self.scale)


def short_nuts(model, steps=2):
    return NUTS(model, max_tree_depth=steps)
"""
FILES = {
    "own.py": CODE,
    "own.toml": 'net = { type = "Skip", width = 2 }\nprior = { type = "Heavy", scale = 2.0 }\n'
    'likelihood = { type = "Robust", scale = 0.3 }',
    "kernel.toml": 'type = "MCMC"\nkernel = "short_nuts"\nnum_samples = 8\nwarmup_steps = 8\n'
    "num_chains = 2\noptions = { steps = 3 }",
    "quick.toml": 'type = "MCLMC"\nnum_samples = 20\nwarmup_steps = 10\nsteps_per_sample = 10',
    "study.toml": 'data = { source = "t.csv", target = "harvest", group = "farm" }\n'
    "report = false\n"
    'models = ["own.toml", "levels.toml"]\nmethods = ["quick.toml"]',
}
FIT = "fit t.csv --target harvest --group farm --out p.st"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "toml", tmp_path, dirs_exist_ok=True))
    runpy.run_path(EXAMPLES / "group_levels.py")["harvests"](150).to_csv("t.csv", index=False)
    for name, text in FILES.items():
        Path(name).write_text(text)

    def cli(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return cli


def error_of(printed):
    return (pd.read_csv(io.StringIO(printed.out))["mean"] - pd.read_csv("t.csv")["harvest"]).std()


def test_own_parts_fit_in_workers_and_predict(cli):
    cli(f"{FIT} --code own.py --model own.toml --method kernel.toml --workers 2")
    assert error_of(cli("predict p.st t.csv --code own.py")) < 0.7
    Path("ran").unlink()
    assert "--code" in cli("predict p.st t.csv", 2).err
    assert not Path("ran").exists() and "short_nuts" not in KERNELS


@pytest.mark.parametrize(
    "part", ["--model own.toml", "--method kernel.toml", "--model levels.toml"]
)
def test_without_the_flag_nothing_is_imported(cli, part):
    assert "pass --code FILE.py" in cli(f"{FIT} {part}", 2).err
    assert not Path("ran").exists()


def test_a_function_that_the_file_only_imports_cannot_be_named(cli):
    Path("own.toml").write_text('net = { type = "system" }')
    assert "cannot be 'system'" in cli(f"{FIT} --code own.py --model own.toml", 2).err


def test_a_file_that_fails_is_named_with_its_line(cli):
    Path("own.py").write_text("a = 1\nb = c\n")
    assert "own.py, line 2 fails: NameError" in cli(f"{FIT} --code own.py", 2).err
    assert "is none" in cli(f"{FIT} --code absent.py", 2).err


def test_the_pyro_example_ends_in_a_report(cli):
    Path("nuts.toml").write_text(
        Path("nuts.toml").read_text().replace("125", "8").replace("= 5", "= 2")
    )
    options = "--code levels.py --model levels.toml --method quick.toml nuts.toml --out o"
    cli(f"compare t.csv --target harvest --group farm {options}")
    assert "level[farm " in Path("o/report.html").read_text()
    assert error_of(cli("predict o/quick.safetensors t.csv --code levels.py")) < 0.6


def test_a_study_runs_it_in_workers_and_again_once_it_changes(cli):
    Path("own.py").write_text(CODE + Path("levels.py").read_text())
    assert "of which 0 are done" in cli("run study.toml --code own.py --workers 2").err
    assert "of which 2 are done" in cli("run study.toml --code own.py").err
    Path("own.py").write_text(Path("own.py").read_text() + "\n")
    Path("study.toml").write_text(FILES["study.toml"].replace(', "levels.toml"', ""))
    assert "of which 0 are done" in cli("run study.toml --code own.py").err
