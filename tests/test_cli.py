import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pyrobnn import MAP
from pyrobnn.cli import main
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.kernels.sghmc import SGHMCKernel
from pyrobnn.posterior import load
from pyrobnn.study import commands


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in a folder with houses.csv and two quick methods."""
    random = np.random.default_rng(0)
    size, town = random.uniform(50, 150, 120).round(1), random.choice(["=North", "South"], 120)
    price = 1000 * size + 30_000 * (town == "South") + random.normal(0, 2000, 120)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"size": size, "town": town, "price": price}).to_csv("houses.csv", index=False)
    (tmp_path / "linear.toml").write_text('net = { type = "MLP", hidden = [] }')
    (tmp_path / "quick.toml").write_text('type = "MAP"\nepochs = 5')

    def cli(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return cli


def test_help_answers_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pyrobnn.cli", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "target" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize("method", ["", "--method laplace"])
def test_fit_says_each_note_once(cli, monkeypatch, method):
    monkeypatch.setattr("pyrobnn.inference.fitting.choose", lambda *_: (MAP(), "Chose MAP."))
    said = cli(f"fit houses.csv --target price --model linear.toml --out p.st {method}").err
    notes = load("p.st").record.notes
    assert notes and [said.count(note) for note in notes] == [1] * len(notes)


def test_predictions_are_csv_in_the_targets_units(cli, tmp_path):
    said = cli("fit houses.csv --target Price --model linear.toml --method laplace --out p.st").err
    assert "The task is regression" in said and "2 categories (=North, South): 'town'" in said
    (tmp_path / "new.csv").write_text("mean;TOWN;Size\na;south;100,5\nb;=North;\nc;West;80\n")
    assert "'Size' has no value in line 3" in cli("predict p.st new.csv", 2).err

    printed = cli("predict p.st new.csv --missing drop --keep town --keep mean --level 0.5")
    rows = pd.read_csv(io.StringIO(printed.out))
    assert list(rows.columns[:3]) == ["TOWN", "input_mean", "mean"]
    assert list(rows["TOWN"]) == ["south", "'=North", "West"]
    assert rows["mean"][0] == pytest.approx(130_500, abs=1500) and np.isnan(rows["mean"][1])
    assert rows["std"][0] == pytest.approx(2000, rel=0.25)
    assert (rows["upper"] - rows["lower"])[0] == pytest.approx(1.349 * rows["std"][0], rel=0.01)
    assert "Warning: Column 'town' has categories" in printed.err and "line 4: West" in printed.err

    filled = pd.read_csv(io.StringIO(cli("predict p.st new.csv --missing fill").out))
    mean_size = pd.read_csv("houses.csv")["size"].mean()
    assert filled["mean"][1] == pytest.approx(1000 * mean_size, abs=1500)


def test_ctrl_c_stops_compare_rather_than_rank_a_short_fit(cli, tmp_path, monkeypatch):
    advance = SGHMCKernel.advance

    def interrupted(kernel):
        if kernel.steps:
            raise KeyboardInterrupt
        advance(kernel)

    monkeypatch.setattr(SGHMCKernel, "advance", interrupted)
    (tmp_path / "cold.toml").write_text('type = "SGHMC"\nwarmup_steps = 0\nsteps_per_sample = 1')
    cli("compare houses.csv --target price --method cold.toml --out out", 130)
    assert not list((tmp_path / "out").iterdir())


def test_classes_come_back_under_their_labels(cli):
    cli("fit houses.csv --target town --method map --out p.st")
    rows = pd.read_csv(io.StringIO(cli("predict p.st houses.csv --keep *").out))
    assert (rows["class"] == rows["town"]).mean() > 0.95
    assert ((rows["p_South"] > rows["p_=North"]) == (rows["class"] == "South")).all()


def test_a_likelihood_sets_the_task_the_outputs_and_the_units(cli, tmp_path):
    table = pd.read_csv("houses.csv").assign(visits=np.arange(120) % 4)
    table.to_csv("visits.csv", index=False)
    cli("fit visits.csv --target visits --likelihood poisson --method quick.toml --out p.st")
    rows = pd.read_csv(io.StringIO(cli("predict p.st visits.csv").out))
    assert rows["upper"].dtype == int and (rows["lower"] >= 0).all()
    assert np.allclose(rows["aleatoric_std"] ** 2, rows["mean"])
    refused = cli("fit visits.csv --target size --likelihood poisson --out p.st", 2)
    assert "in line 2, but Poisson needs counts" in refused.err

    (tmp_path / "loud.toml").write_text('likelihood = { type = "Heteroscedastic", scale = 2000 }')
    cli("fit houses.csv --target price --model loud.toml --method quick.toml --out p.st")
    noise = pd.read_csv(io.StringIO(cli("predict p.st houses.csv").out))["aleatoric_std"]
    assert noise.nunique() > 1 and noise.between(1000, 8000).all()


def test_compare_ranks_and_keeps_what_did_not_fail(cli, tmp_path, monkeypatch):
    def fit(model, data, method, **options):
        if method.name == "vi":
            raise DivergenceError("at step 3")
        return real(model, data, method, **options)

    real = commands.fit
    monkeypatch.setattr(commands, "fit", fit)
    printed = cli("compare --method quick.toml vi,laplace houses.csv --target price --out o", 1)
    assert "vi failed: at step 3" in printed.err
    assert printed.out.index("laplace") < printed.out.index("quick")
    files = {f"{name}.{kind}" for name in ("laplace", "quick") for kind in ("nc", "safetensors")}
    assert {path.name for path in (tmp_path / "o").iterdir()} == files | {
        "report.html",
        "metrics.csv",
    }
    metrics = pd.read_csv("o/metrics.csv")
    assert list(metrics["method"]) == ["laplace", "quick"] and metrics["loo_rows"][0] == 96
    assert load("o/laplace.safetensors").record.num_data == 96
    assert "vi failed" in (tmp_path / "o/report.html").read_text()


def test_the_demo_has_a_folder_for_each_task(cli):
    cli("demo --method quick.toml")
    assert "rmse" in pd.read_csv("out/demo/diabetes/metrics.csv")
    assert "accuracy" in pd.read_csv("out/demo/breast-cancer/metrics.csv")


def test_run_prints_a_summary_and_resumes(cli, tmp_path):
    study = 'data = { source = "houses.csv", target = "price" }\nmethods = ["quick.toml"]'
    (tmp_path / "s.toml").write_text(study)
    assert "±" in cli("run s.toml --seed 3 --seed 4").out.split("quick")[1]
    assert list(pd.read_csv("out/s/results.csv")["seed"]) == [3, 4]
    assert "1 cells, of which 1 are done" in cli("run s.toml --seed 3").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare absent.csv --target price", "absent.csv: Cannot read"),
        ("compare houses.csv --target prise", "Did you mean 'price'"),
        ("compare houses.csv --target price --method laplase", "Did you mean 'laplace'"),
        ("compare houses.csv --target price --method linear.toml", "needs a 'type'"),
        ("compare houses.csv --target price --model quick.toml", "Unknown key 'type'"),
        ("compare houses.csv --target price --missing dorp", "Did you mean 'drop'"),
        ("compare houses.csv --target price --test-fraction 20", "between 0 and 1"),
        ("compare houses.csv --target price --workers 0", "at least 1"),
        ("compare houses.csv --target price --device gpu", "'gpu'"),
        ("compare houses.csv --target price --out houses.csv", "houses.csv"),
        ("compare houses.csv --target town --task regression", "must hold finite numbers"),
        ("fit houses.csv --target price --out houses.csv", "--out must name"),
        ("fit houses.csv --target price --out p.st --method map vi", "one --method"),
        ("predict houses.csv houses.csv", "houses.csv"),
        ("predict absent.st houses.csv", "absent.st"),
        ("predict absent.st houses.csv --level 95", "between 0 and 1"),
        ("run absent.toml", "Cannot read"),
    ],
)
def test_bad_input_exits_2_with_a_message(cli, line, message):
    printed = cli(line, 2)
    assert message in printed.err.split("Error: ")[-1] and not printed.out
