import itertools

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.diagnostics import evaluate, importance, report, sweep, tradeoff
from pyrobnn.diagnostics.sweeps import grid
from tests.diagnostics import linear
from tests.diagnostics.pages import Page

TRAIN, TEST = linear.classification_rows(60, 0), linear.classification_rows(50, 1)
TESTS = {0: TEST, 30: (2 * TEST[0].roll(1, 1), TEST[1])}


@pytest.fixture(autouse=True)
def _several_runs_of_rows(monkeypatch):
    monkeypatch.setattr(grid, "_MAX_ROWS", 32)


def network(outputs=3):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def classifier(net=None):
    return pb.BNN(net or network(), pb.LastLayer(), likelihood=pb.Categorical())


def assert_cells_equal_fits(net, subset, likelihood, train, tests, axes, tolerance=1e-8):
    model = pb.BNN(net, subset(pb.Isotropic()), likelihood=likelihood)
    found = sweep(model, train, tests, axes, seed=3)
    assert found.nll.dims == ("model", "seed", "shift", *axes)
    for values in itertools.product(*axes.values()):
        setting = dict(zip(axes, values, strict=True))
        cells = found.sel(model="model", seed=3, **setting)
        precision = setting.pop("prior_precision", None)
        prior = subset(pb.Isotropic(precision and precision**-0.5))
        model = pb.BNN(net, prior, likelihood=likelihood)
        post = pb.fit(model, train, pb.Laplace(**setting), pretrained=True, seed=3)
        for shift, test in tests.items():
            cell = {key: float(value) for key, value in cells.sel(shift=shift).items()}
            scores = evaluate(post, test, seed=3)
            scores.pop("ambiguity", None)
            scores.pop("auroc", None)
            assert cell == pytest.approx(scores, rel=tolerance)


@pytest.mark.parametrize("subset", [pb.LastLayer, lambda prior: prior], ids=["last", "all"])
def test_cells_equal_separate_fits(subset):
    axes = {
        "prior_precision": [1e-2, 10],
        "structure": ["diag", "kron"],
        "link": ["mc", "probit", "bridge"],
        "likelihood_temperature": [0.1, 1],
    }
    assert_cells_equal_fits(network(), subset, pb.Categorical(), TRAIN, TESTS, axes)


def test_a_prior_left_out_is_tuned_as_in_a_fit():
    axes = {"likelihood_temperature": [0.5], "temperature": [0.1, 1], "logit_scale": [2]}
    axes["link"] = ["mc", "centered_probit"]
    assert_cells_equal_fits(network(), lambda p: p, pb.Categorical(), TRAIN, TESTS, axes, 1e-4)


@pytest.mark.parametrize("outputs", [1, 2])
def test_regression_retunes_the_noise_in_each_cell(outputs):
    train, test = ((x, x[:, :outputs].sin().squeeze(1)) for x in (TRAIN[0], TEST[0]))
    axes = {"prior_precision": [0.1, 10], "structure": ["full", "lowrank"]}
    net = network(outputs)
    assert_cells_equal_fits(net, pb.LastLayer, pb.Gaussian(), train, {"a": test}, axes, 1e-4)


def test_bernoulli_and_loaders():
    train, test = (DataLoader(TensorDataset(x, y % 2), batch_size=16) for x, y in (TRAIN, TEST))
    axes = {"prior_precision": [1], "link": ["mc", "bridge"]}
    assert_cells_equal_fits(network(1), pb.LastLayer, pb.Bernoulli(), train, {0: test}, axes)


def test_a_last_layer_sweep_reads_each_row_once(monkeypatch):
    rows, decompositions, eigh = [], [], torch.linalg.eigh
    net = network()
    net[0].register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    monkeypatch.setattr(torch.linalg, "eigh", lambda m: decompositions.append(m) or eigh(m))
    axes = {"prior_precision": [0.1, 1, 10], "structure": ["diag", "kron", "full"]}
    sweep(classifier(net), TRAIN, TESTS, axes | {"likelihood_temperature": [0.5, 1]})
    assert sum(count for count in rows if count > 3) == 60 + 2 * 50  # probes take up to three
    assert sorted(len(matrix) for matrix in decompositions) == [3, 6, 18]


def test_models_and_seeds_are_labelled(tmp_path):
    a0, a1, b = classifier(), classifier(), classifier()
    axes = {"prior_precision": np.array([1, 10]), "link": "probit"}
    found = sweep({"a": {0: a0, 7: a1}, "b": b}, TRAIN, TEST, axes)
    assert dict(found.sizes) == {"model": 2, "seed": 2, "shift": 1, "prior_precision": 2, "link": 1}
    alone = sweep(a1, TRAIN, TEST, axes)
    np.testing.assert_array_equal(found.nll.sel(model="a", seed=7), alone.nll[0, 0])
    assert found.nll.sel(model="b", seed=7).isnull().all()
    found.to_netcdf(tmp_path / "sweep.nc")
    assert xr.load_dataset(tmp_path / "sweep.nc").identical(found)
    assert (
        report({}, None, tmp_path / "one.html", sweep=found).verdict[0].startswith("For a, prior")
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grid": {"prior_precison": [1]}}, pb.SettingError, "Did you mean 'prior_precision'"),
        ({"grid": {"prior_precision": [1, 0]}}, pb.SettingError, "positive"),
        ({"grid": {"link": ["probbit"]}}, pb.SettingError, "Did you mean 'probit'"),
        ({"grid": {"temperature": [1, 1.0]}}, pb.SettingError, "values that differ"),
        ({"models": network()}, pb.SettingError, "trained BNN"),
        ({"tests": {5: (TEST[0], TEST[1] + 3)}}, pb.DataError, "test set 5"),
        ({"device": "abacus"}, pb.SettingError, "abacus"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sweep(**{"models": classifier(), "train": TRAIN, "tests": TEST, "grid": {}} | change)


def invented():
    """The precision trades fit for robustness; the link is worth 0.1 everywhere."""
    by_precision = np.array([[0.9, 0.5, 0.1], [1.0, 3.0, 2.0]])
    nll = (by_precision[..., None] + [0.1, 0.0])[None, None]
    coords = {"model": ["<b>"], "seed": [0], "shift": [0, 90], "prior_precision": [0.01, 1, 100]}
    coords["link"] = ["probit", "mc"]
    return xr.Dataset({"nll": (list(coords), nll), "ece": (list(coords), nll / 10)}, coords)


def test_importance_is_the_mean_range():
    table = importance(invented()).loc["<b>"]
    assert list(table.index) == ["prior_precision", "link"]
    np.testing.assert_allclose(table, [[1.4, 0.8, 2.0], [0.1, 0.1, 0.1]])


def test_the_frontier_holds_the_unbeaten_settings():
    table = tradeoff(invented())
    frontier = table[table.frontier]
    assert frontier[["prior_precision", "link"]].values.tolist() == [[100, "mc"], [0.01, "mc"]]
    assert tradeoff(invented().sel(shift=0)).frontier.tolist() == [True] + [False] * 5


def test_a_sweep_alone_makes_a_page(tmp_path):
    result = report({}, None, tmp_path / "sweep.html", sweep=invented())
    assert result.verdict[0] == "For <b>, prior_precision matters most and link least."
    assert (
        "prior_precision=0.01, link=mc lowers the mean NLL from 2.000 to 1.000" in result.verdict[2]
    )
    page = Page(result.path)
    assert page.headings == ["Verdict", "Sensitivity", "Settings"]
    assert result.verdict[0] in page.text
    assert "Rotation (degrees)" in page.pictures["NLL against the shift, by link"]
    lone = invented().isel(prior_precision=0, link=0)
    assert report({}, None, result.path, sweep=lone).verdict == [
        "The one setting of <b> has an NLL of 1.000."
    ]


def test_too_many_outputs_for_shared_covariances():
    axes = {"prior_precision": [1], "structure": ["kron"], "link": ["mc", "probit"]}
    assert_cells_equal_fits(network(130), pb.LastLayer, pb.Categorical(), TRAIN, {0: TEST}, axes)


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.LastLayer()], ids=["whole", "head"])
def test_a_model_that_standardised_its_data_is_scored_in_raw_units(prior):
    x = 100 + 30 * torch.randn(80, 3, dtype=torch.float64)
    y = 3000 * x[:, 0] + 2e4 * torch.randn(80)
    train, test = (x[:50], y[:50]), (x[50:], y[50:])
    model = pb.BNN(network(1), prior, likelihood=pb.Gaussian())
    trained = pb.fit(model, train, pb.MAP(epochs=50)).model
    cell = sweep(trained, train, test, {"structure": ["full"]})
    scores = evaluate(pb.fit(trained, train, pb.Laplace(structure="full"), pretrained=True), test)
    assert {key: cell[key].item() for key in scores} == pytest.approx(scores, rel=1e-5)
