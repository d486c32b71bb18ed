import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from pyrobnn import diagnostics
from pyrobnn.errors import DivergenceError, IncompatibleError
from pyrobnn.inference import fit
from pyrobnn.inference.training.map import MAP
from pyrobnn.study import fits as fitting
from pyrobnn.study import read_study, run_study
from pyrobnn.study.datasets import load_split
from pyrobnn.study.results import summarize
from tests.image_sets import write_bars

TABLE = """
seeds = [0, 1]
data = { source = "rows.csv", target = "y", valid_fraction = 0.25 }
models = { net = { type = "MLP", hidden = [4] } }

[[methods]]
method = { type = "MAP", epochs = 20 }
"""
IMAGES = """
rotations = [90]
data = { source = "mnist", classes = [0, 1], ood = ["held-out"], normalize = true }
models = { net = { type = "MLP", hidden = [4] } }
pretrain = { method = { type = "MAP", epochs = 60 } }

[[methods]]
method = "map"
pretrained = true

[[methods]]
method = "laplace"
prior = { type = "LastLayer" }
pretrained = true
"""


@pytest.fixture
def run(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 60))
    pd.DataFrame({"x": x[0], "y": 3 * x[0] + x[1]}).to_csv(tmp_path / "rows.csv", index=False)
    write_bars(tmp_path / "mnist")

    def run(text, out="out", **options):
        (tmp_path / "study.toml").write_text(text)
        study = read_study(tmp_path / "study.toml")
        return run_study(study, tmp_path / out, data=tmp_path, **options)

    return run


@pytest.fixture
def fits(monkeypatch):
    """Record each call of `fit`, and stand a quick stub in for the report."""
    calls = []

    def counting(model, data, method, **options):
        calls.append({"model": model, "data": data, "method": method, **options})
        return fit(model, data, method, **options)

    monkeypatch.setattr(fitting, "fit", counting)
    monkeypatch.setattr(diagnostics, "report", lambda _, __, path, **k: Path(path).write_text(""))
    return calls


def scores(results):
    return results.scores.drop(columns="seconds")


def test_a_cell_is_the_plain_fit_and_evaluation(run, fits, tmp_path):
    results = run(TABLE)
    study = read_study(tmp_path / "study.toml")
    split = load_split(study.data[0], 0)
    options = {"valid": split.valid, "preprocessing": split.preprocessing, "progress": False}
    post = fit(study.models[0].build(split, 1), split.train, MAP(epochs=20), seed=1, **options)
    row = pd.read_csv(tmp_path / "out/results.csv").iloc[1]
    expected = diagnostics.evaluate(post, split.test, seed=1)
    assert dict(row[list(expected)]) == pytest.approx(expected)
    assert row["gradient_steps"] == post.record.gradient_steps
    assert results.scores["nll"].nunique() == 2 and not results.failures


def test_the_scoring_keys_rescore_without_a_refit(run, fits, tmp_path):
    text = TABLE.replace('"MAP"', '"VI", kl_weight = 0.5')
    usual = run(text).scores
    assert list(usual["kl_weight"]) == [0.5] * 2 and usual["parameters"].min() >= 2 * 13
    assert (run("level = 0.5" + text).scores["width"] < usual["width"] / 2).all()
    assert (run("num_samples = 2\nreport = false" + text).scores["nll"] != usual["nll"]).all()
    assert len(fits) == 2 and not list(tmp_path.glob("out/**/report.html"))


def test_an_interrupted_study_resumes_to_the_same_result(run, fits, monkeypatch):
    whole, counting = run(TABLE, out="whole"), fitting.fit

    def interrupted(*arguments, **options):
        if options["seed"] == 1:
            raise KeyboardInterrupt
        return counting(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "fit", interrupted)
        run(TABLE)
    fits.clear()
    pd.testing.assert_frame_equal(scores(run(TABLE)), scores(whole))
    assert [call["seed"] for call in fits] == [1]


def test_edits_redo_exactly_what_they_touch(run, fits, tmp_path):
    def refits(text):
        fits.clear()
        assert not run(text).failures
        return len(fits)

    assert refits(TABLE) == 2
    assert refits(TABLE + 'name = "renamed"') == 0
    assert refits(TABLE.replace("[0, 1]", "[0, 1, 2]")) == 1
    for old, new in [("20", "21"), ("[4]", "[5]"), ("0.25", "0.3")]:
        assert refits(TABLE.replace(old, new)) == 2
    assert refits(TABLE + 'prior = { type = "Isotropic", scale = 2 }') == 2
    split = load_split(read_study(tmp_path / "study.toml").data[0], 0)
    for part, expected in ((split.test, 0), (split.train, 2)):
        before = run(TABLE).scores["nll"]
        lines = (tmp_path / "rows.csv").read_text().splitlines()
        lines[part[0].index[0] - 1] = "0.5,9"
        (tmp_path / "rows.csv").write_text("\n".join(lines))
        assert refits(TABLE) == expected
        assert (run(TABLE).scores["nll"] != before).all()


def test_a_grid_is_judged_on_the_validation_rows_alone(run, fits, monkeypatch):
    counting, judged = fitting.fit, []

    def diverging(model, data, method, **options):
        if method.epochs == 2:
            raise DivergenceError("at step 1")
        return counting(model, data, method, **options)

    def evaluate(post, data, **_):  # validation rows prefer few epochs, and test rows many
        judged.append(len(data[1]))
        return {"nll": post.record.settings["epochs"] * (1 if len(data[1]) == 14 else -1)}

    monkeypatch.setattr(fitting, "fit", diverging)
    monkeypatch.setattr(diagnostics, "evaluate", evaluate)
    results = run(TABLE.replace("0.25", "0.3") + "grid.method.epochs = [2, 5, 3, 4]")
    assert list(results.scores["choice"]) == ["method.epochs=3"] * 2
    assert list(results.trials["valid_nll"][:4]) == [math.inf, 5, 3, 4]
    assert judged == [14, 14, 14, 12] * 2 and len(fits) == 6


def test_a_failed_cell_costs_no_other_and_is_tried_again(run, fits, monkeypatch):
    counting = fitting.fit

    def failing(*arguments, **options):
        if options["seed"] == 0:
            raise MemoryError("no room")
        return counting(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit", failing)
        results = run(TABLE)
    (failure,) = results.failures
    assert failure.startswith(
        f"rows, split 0, mlp, seed 0, map: MemoryError: no room (at {__file__}"
    )
    assert list(results.scores["seed"]) == [1]
    assert list(run(TABLE).scores["seed"]) == [0, 1]


def test_what_cannot_work_stops_the_study_before_any_training(run, fits):
    with pytest.raises(IncompatibleError, match="laplace on rows"):
        run(TABLE + '[[methods]]\nmethod = "laplace"\nprior = { type = "Point" }')
    assert not fits


def test_post_hoc_arms_share_one_network_and_meet_every_test_set(run, fits):
    results = run(IMAGES)
    assert not results.failures
    assert [call["pretrained"] for call in fits] == [False, True, True]
    start, first, second = (call["model"].network.weights["output.weight"] for call in fits)
    assert torch.equal(first, second) and not torch.equal(start, first)
    accuracy = results.scores.set_index(["rotation", "method"])["accuracy"]
    assert (accuracy[0] == 1).all() and (accuracy[90] < 0.9).all()
    assert list(results.ood["ood"]) == ["held-out"] * 2 and "auroc_entropy" in results.ood
    fits.clear()
    assert len(run(IMAGES.replace("[90]", "[90, 45]")).scores) == 6 and not fits
    run(IMAGES.replace("epochs = 60", "epochs = 5"))
    assert len(fits) == 3


def test_augmentation_reaches_the_fit_as_a_loader(run, fits):
    assert not run(IMAGES.replace("normalize", "augment").replace("60", "2")).failures
    assert isinstance(fits[0]["data"], torch.utils.data.DataLoader)


def test_a_sweep_is_kept_for_each_seed_and_merged(run, fits, monkeypatch, tmp_path):
    swept = []

    def sweep(models, train, tests, grid):
        ((name, by_seed),) = models.items()
        swept.extend(by_seed)
        coords = {"model": [name], "seed": list(by_seed), "shift": list(tests), **grid}
        return xr.Dataset({"nll": xr.DataArray(float(swept[-1]), coords, list(coords))})

    monkeypatch.setattr(diagnostics, "sweep", sweep, raising=False)
    text = IMAGES.replace("60", "2") + '[sweep]\nlink = ["probit", "bridge"]'
    run("seeds = [5]" + text)
    assert not run("seeds = [5, 7]" + text).failures and swept == [5, 7]
    saved = xr.load_dataset(tmp_path / "out/mnist/sweep.nc")["nll"]
    assert saved.sel(model="mlp", shift=90, link="bridge").values.tolist() == [5, 7]
    assert list(saved["link"]) == ["probit", "bridge"]


def test_workers_give_the_same_scores_and_a_real_report(run, tmp_path):
    text = "seeds = [0, 1]" + IMAGES
    results = run(text, workers=2)
    assert not results.failures
    assert "laplace" in (tmp_path / "out/mnist/mlp/report.html").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnostics, "report", lambda _, __, path, **k: Path(path).write_text(""))
        alone = run(text, out="alone")
    np.testing.assert_allclose(results.scores["nll"], alone.scores["nll"], rtol=1e-3)


def test_the_standard_error_is_over_splits_when_there_are_several():
    table = pd.DataFrame({"split": [0, 0, 1, 1], "seed": [0, 1, 0, 1], "nll": [1.0, 3, 5, 7]})
    table = table.assign(data="d", model="m", method="map", rotation=0)
    both, first = (summarize(rows, "rotation").iloc[0] for rows in (table, table[:2]))
    assert (both["runs"], both["nll"], both["nll_se"]) == (4, 4, pytest.approx(2))
    assert (first["nll"], first["nll_se"]) == (2, pytest.approx(1))
