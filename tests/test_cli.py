import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyrobnn import MAP
from pyrobnn.cli import main
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.mcmc.chains import Chains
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
    assert "'Size' has no value in line 3" in cli("predict p.st new.csv --missing error", 2).err

    printed = cli("predict p.st new.csv --missing drop --keep town --keep mean --level 0.5")
    rows = pd.read_csv(io.StringIO(printed.out))
    assert list(rows.columns[:3]) == ["TOWN", "input_mean", "mean"]
    assert list(rows["TOWN"]) == ["south", "'=North", "West"]
    assert rows["mean"][0] == pytest.approx(130_500, abs=1500) and np.isnan(rows["mean"][1])
    assert rows["std"][0] == pytest.approx(2000, rel=0.25)
    assert (rows["upper"] - rows["lower"])[0] == pytest.approx(1.349 * rows["std"][0], rel=0.01)

    filled = pd.read_csv(io.StringIO(cli("predict p.st new.csv").out))
    mean_size = pd.read_csv("houses.csv")["size"].mean()
    assert filled["mean"][1] == pytest.approx(1000 * mean_size, abs=1500)


def test_ctrl_c_stops_compare_rather_than_rank_a_short_fit(cli, tmp_path, monkeypatch):
    advance = Chains.advance

    def interrupted(chains):
        if chains.steps:
            raise KeyboardInterrupt
        return advance(chains)

    monkeypatch.setattr(Chains, "advance", interrupted)
    (tmp_path / "cold.toml").write_text('type = "SGHMC"\nwarmup_steps = 0\nsteps_per_sample = 1')
    cli("compare houses.csv --target price --method cold.toml --out out", 130)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("command", ["fit --out o/cold.safetensors", "compare --out o"])
def test_ctrl_c_replaces_no_file(cli, tmp_path, monkeypatch, command):
    def interrupted(chains):
        if chains.steps > 3:
            raise KeyboardInterrupt
        return advance(chains)

    advance, out = Chains.advance, tmp_path / "o"
    monkeypatch.setattr(Chains, "advance", interrupted)
    (tmp_path / "cold.toml").write_text('type = "SGHMC"\nwarmup_steps = 0\nsteps_per_sample = 1')
    out.mkdir()
    earlier = [out / name for name in ("cold.safetensors", "quick.safetensors", "metrics.csv")]
    for file in earlier:
        file.write_text("earlier")
    first = "quick.toml" * command.startswith("compare")
    cli(f"{command} houses.csv --target price --method {first} cold.toml", 130)
    assert [file.read_text() for file in earlier] == ["earlier"] * 3
    assert len(list(out.glob("unfinished-*/quick.safetensors"))) == bool(first)


@pytest.mark.parametrize(
    "line",
    [
        f"fit houses.csv --target price --out {'long' * 60}.st",
        "fit houses.csv --target price --out houses.csv/p.st",
        "compare houses.csv --target price --out taken",
        "compare own/predictions.csv --target price --out own",
    ],
)
def test_outputs_are_checked_before_the_fit(cli, tmp_path, monkeypatch, line):
    fits = []
    monkeypatch.setattr(commands, "fit", lambda *given, **_: fits.append(given))
    (tmp_path / "taken/report.html").mkdir(parents=True)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/predictions.csv").write_text((tmp_path / "houses.csv").read_text())
    assert re.search("Cannot write|the table itself", cli(line, 2).err) and not fits


def test_a_saved_posterior_reads_new_files_as_it_read_its_own(cli, tmp_path):
    rows = [
        f"{area:,};{area / 100:.2f}".translate({44: 46, 46: 44}) for area in range(700, 2900, 70)
    ]
    (tmp_path / "de.csv").write_text("\n".join(rows))
    cli("fit de.csv --target 2 --model linear.toml --method map --out p.st")
    (tmp_path / "new.csv").write_text("1.200\n")
    means = pd.read_csv(io.StringIO(cli("predict p.st new.csv").out))["mean"]
    assert list(means) == pytest.approx([12], abs=0.5)


def test_a_posterior_of_the_first_format_predicts_from_a_file(cli, tmp_path):
    saved = Path(__file__).parent / "posterior/io/fixtures/v1/laplace-full-table.safetensors"
    post = load(saved)
    cells = {"number": [0.5, 2.25], "date": ["2024-01-31", "2024-03-01"]}
    used = [column for column in post.preprocessing.columns if column.num_features]
    x = pd.DataFrame({c.name: cells.get(c.kind) or c.categories[:2] for c in used})
    x.to_csv("new.csv", index=False)
    rows = pd.read_csv(io.StringIO(cli(f"predict {saved} new.csv").out))
    assert list(rows["mean"]) == pytest.approx(post.predict(x).mean.flatten().tolist(), rel=1e-5)


def test_compare_tests_a_series_on_its_latest_rows_and_writes_them_out(cli):
    table = pd.read_csv("houses.csv").assign(note=[f"@{n}" for n in range(120)])
    days = pd.date_range("2024-01-01", periods=120).strftime("%d/%m/%Y")
    table.assign(day=days).sample(frac=1, random_state=0).to_csv("days.csv", index=False)
    said = cli("compare days.csv --target price --method quick.toml --ignore note --out o").err
    assert "The latest 24 rows by 'day' are held out" in said
    rows, metrics = pd.read_csv("o/predictions.csv"), pd.read_csv("o/metrics.csv")
    assert list(rows.columns[:6]) == ["size", "town", "price", "note", "day", "mean"]
    assert set(rows["day"]) == set(days[96:]) and rows["note"].str.startswith("'@").all()
    errors = rows["mean"] - rows["price"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(metrics["rmse"][0], rel=1e-3)


def test_compare_and_studies_score_known_and_new_groups_apart(cli, tmp_path):
    table = pd.read_csv("houses.csv").assign(subject=np.arange(120) % 20)
    table.to_csv("groups.csv", index=False)
    printed = cli("compare groups.csv --target price --method quick.toml --out o")
    assert "'subject' names groups of rows" in printed.err
    assert "On known groups" in printed.out and "On new groups" in printed.out
    assert "Known and new groups" in (tmp_path / "o/report.html").read_text()
    rows, metrics = pd.read_csv("o/predictions.csv"), pd.read_csv("o/metrics.csv").iloc[0]
    is_new = rows.groupby("subject")["price"].transform("size") == 6
    for kind, own in (("new", rows[is_new]), ("known", rows[~is_new])):
        assert metrics[f"{kind}_groups_rows"] == len(own) == 12
        rmse = np.sqrt(np.mean((own["mean"] - own["price"]) ** 2))
        assert metrics[f"{kind}_groups_rmse"] == pytest.approx(rmse, rel=0.05)

    data = '{ source = "groups.csv", target = "price", group = "subject", ignore = ["subject"] }'
    (tmp_path / "s.toml").write_text(f'data = {data}\nmethods = ["quick.toml"]\nreport = false')
    assert "On new groups" in cli("run s.toml").out
    assert pd.read_csv("out/s/results.csv")["new_groups_rows"][0] == 12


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
        "baselines.csv",
        "predictions.csv",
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
        ("compare houses.csv --target price --split time", "'random'"),
        ("compare houses.csv --target price --time town", "must hold dates"),
        ("fit houses.csv --target price --group twon --out p.st", "Did you mean 'town'"),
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
