import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

from pyrobnn.diagnostics import plot_calibration, plot_shift, report
from pyrobnn.diagnostics.reporting import sections
from pyrobnn.errors import DataError, SettingError
from tests.diagnostics import linear
from tests.diagnostics.pages import Page

TRAIN, TEST = linear.regression_rows(30, 0), linear.regression_rows(60, 1)
NAMES = ["<script>alert(1)</script>", r"_cost $\oops{$", "贝叶斯 & Ωμέγα"]


def global_state():
    return (
        matplotlib.get_backend(),
        dict(matplotlib.rcParams),
        pyplot.get_fignums(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    posts = [
        linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 2, 60)),
        linear.point_posterior(TRAIN, noise=0.2, warnings=("<b>bold</b>",)),
        linear.point_posterior(TRAIN, noise=0.8),
    ]
    own = pyplot.figure()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):  # a user's own settings
        before = global_state()
        result = report(
            dict(zip(NAMES, posts, strict=True)),
            TEST,
            tmp_path_factory.mktemp("report") / "new folder" / "report.html",
            train=TRAIN,
            title="</title><script>",
            notes=["<img src=x>"],
            shifts={0: TEST, 45: (1.5 * TEST[0], TEST[1])},
            ood={"<i>far</i>": 9 * TEST[0]},
        )
        after = global_state()
    pyplot.close(own)
    return result, Page(result.path), before, after


def test_the_verdict_opens_the_page_and_every_section_follows(written):
    result, page, *_ = written
    assert page.headings == [
        "Verdict",
        "Ranking",
        "Calibration",
        "Worst slices",
        "Abstaining",
        "Predictive check",
        "Convergence",
        "Exploration",
        "LOO and Pareto k",
        "Shift",
        "Out of distribution",
        "Settings",
    ]
    assert result.verdict[0].startswith(f"{result.table.index[0]} predicts best")
    assert result.verdict[0] in page.text
    assert f"{result.table.nll.iloc[-1]:.3f}" in page.text
    assert "steps_per_sample=10" in page.text
    for kind in ("Risk and coverage", "Posterior-predictive check", "Pareto k"):
        assert f"{kind} of {NAMES[0]}" in page.pictures
    for kind in ("Trace", "Rank"):
        assert f"{kind} plot of {NAMES[0]}: predictions" in page.pictures


def test_the_page_needs_no_network(written):
    page = written[1]
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert not page.tags & {"script", "link", "iframe"}
    assert "url(" not in page.text


def test_names_stay_text(written):
    page = written[1]
    for text in (*NAMES, "</title><script>", "<img src=x>", "<b>bold</b>", "<i>far</i>"):
        assert text in page.text
    assert set(NAMES) <= set(page.pictures["Stacking weights"])
    assert set(NAMES) <= set(page.pictures["Differences in total log score, with standard errors"])


def test_global_state_is_left_alone(written):
    assert written[2] == written[3]


def test_many_rows_are_thinned_and_loo_is_explained(tmp_path):
    train, test = linear.classification_rows(10, 0), linear.classification_rows(1200, 1)
    post = linear.classification_posterior(train, shape=(1, 10))
    text = Page(report({"one chain": post}, test, tmp_path / "report.html").path).text
    assert "a random 1,000 of the 1,200 rows" in text
    assert "train=(x_train, y_train)" in text
    assert "LOO elpd" not in text


def test_a_new_file_is_a_new_section(tmp_path, monkeypatch):
    (tmp_path / "spectrum.py").write_text(
        "from pyrobnn.diagnostics.reporting.parts import Section, Text\n"
        "from pyrobnn.diagnostics.reporting.verdict import Finding\n"
        "ORDER = 15\n"
        "def build(evidence):\n"
        "    found = Finding(evidence.entries[0].name, 'low rank', 'Flat.', 'more')\n"
        "    return Section('Spectrum', [Text('Eigenvalues')], findings=[found])\n"
    )
    monkeypatch.setattr(sections, "__path__", [*sections.__path__, str(tmp_path)])
    one_row = TEST[0][:1], TEST[1][:1]
    result = report({"map": linear.point_posterior(TRAIN)}, one_row, tmp_path / "report.html")
    assert Page(result.path).headings[1:3] == ["Ranking", "Spectrum"]
    assert result.verdict[-1] == "map (low rank): Flat. Try more."


def test_a_failure_names_its_place_and_keeps_the_old_page(tmp_path):
    path, posts = tmp_path / "report.html", {"map": linear.point_posterior(TRAIN)}
    path.write_text("old")
    with pytest.raises(DataError, match=r"ood\['gaps'\].*NaN"):
        report(posts, TEST, path, ood={"gaps": TEST[0] * torch.nan})
    with pytest.raises(SettingError, match="or a sweep"):
        report({}, None, path)
    with pytest.raises(SettingError, match="shifts must be a dict"):
        report(posts, TEST, path, shifts=[TEST])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("report.html", "old")
    ]


def test_plots_return_axes_with_the_right_curves():
    posts = {
        "_narrow": linear.point_posterior(TRAIN, noise=0.1),
        "$": linear.point_posterior(TRAIN),
    }
    ax = plot_calibration(posts, TEST)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_narrow", r"\$"]
    low, high = posts["_narrow"].predict(TEST[0]).interval(0.5)
    half = ((low <= TEST[1]) & (TEST[1] <= high)).double().mean()
    assert np.interp(0.5, *ax.lines[1].get_data()) == pytest.approx(half)
    ax.clear()
    assert plot_shift(posts, {90: (-TEST[0], TEST[1]), 0: TEST}, score="rmse", ax=ax) is ax
    angles, errors = ax.lines[0].get_data()
    assert list(angles) == [0, 90]
    assert errors[1] > 3 * errors[0]
    pyplot.close(ax.figure)


def test_importing_loads_no_plotting_library():
    code = "import sys, pyrobnn.diagnostics; print({'arviz', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_degenerate_posteriors_still_get_a_page(tmp_path):
    train, test = linear.classification_rows(10, 0), (100 * torch.eye(3)[[0] * 5], torch.zeros(5))
    stuck = linear.classification_posterior(train)
    stuck.draws = {name: value[:, :1].expand_as(value) for name, value in stuck.draws.items()}
    posts = {
        "saturated": linear.classification_posterior(train),
        "stuck": stuck,
        "short": linear.classification_posterior(train, shape=(2, 2)),
    }
    result = report(posts, test, tmp_path / "report.html", train=train)
    assert result.verdict[1] == "stuck scores exactly the same."
    assert result.table.rhat.notna().tolist() == [True, False, False]
    assert "A chain never moved" in Page(result.path).text
