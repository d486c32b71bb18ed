"""What else takes a table's posterior: joint moments, certificates, conformal ends, checkpoints."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pyrobnn as pb
from pyrobnn.diagnostics import certify, conformalize
from tests.inference.preparation.test_table_statistics import LAPLACE, fit, plane, prices


def test_joint_moments_average_over_gaps_and_share_the_drift():
    x, y = plane(150, 0)
    walk = np.random.default_rng(1).normal(0, 0.3, 150).cumsum()
    post = fit(x.assign(t=np.arange(150)), y + walk, time="t")
    new = pd.DataFrame({"a": [0.5, np.nan, np.nan, 0, 0], "b": 1.0, "t": [70, 70, 70, 300, 300]})
    (mean, covariance), prediction = post.joint(new), post.predict(new)
    spread = covariance.diag().sqrt()
    torch.testing.assert_close(mean[:, 0], prediction.mean, atol=0.1, rtol=0)
    torch.testing.assert_close(spread, prediction.epistemic_std, atol=0, rtol=0.1)
    correlation = covariance / spread.outer(spread)
    assert spread[1] > 2.5 and correlation[1, 2] < 0.05 and correlation[3, 4] > 0.99


def test_a_certificate_refuses_gaps_and_takes_the_other_rows():
    x, y = plane(200, 0)
    x.loc[150, "b"], y = np.nan, y > 0
    columns = pb.Preprocessing.learn(x[:50], y[:50], "classification")
    model = pb.BNN(pb.MLP(2, 2, hidden=()), pb.Isotropic(1.0), likelihood=pb.Categorical())
    post = pb.fit(model, (x[50:], y[50:]), LAPLACE, preprocessing=columns)
    with pytest.raises(pb.DataError, match=r"'b' has a gap.* row 150"):
        certify(post, (x[50:], y[50:]))
    assert certify(post, (x[50:].drop(150), y[50:].drop(150)), num_samples=50).num_data == 149


def test_conformal_intervals_of_a_price_are_not_negative():
    post, (x, y) = fit(*prices(100, 0)), prices(100, 1)
    assert conformalize(post, (x, 4 * y)).interval(x)[0].min() == 0


def old_fit(folder, subjects=False):
    """A fit to gaps, uneven copies, a wild cell, a long tail and a skewed target.

    Its inputs are the same on any machine, since a checkpoint holds their hash.
    """
    row = np.arange(32).repeat(1 + np.arange(32) % 3)
    a, tail = row * 7 % 32 / 8, 2.0 ** (row * 11 % 32 // 2)
    x = pd.DataFrame({"a": a, "gappy": np.where(row % 5, row / 4, np.nan), "tail": tail})
    x["wild"], x["kind"] = np.where(row == 3, 1e6, row % 7), np.where(row % 2, "u", "v")
    x, y = x.assign(subject=row % 8) if subjects else x, 2.0 ** (2 * a // 1) + row / 64
    columns = pb.Preprocessing.learn(x, y, "regression", fill_gaps=True)
    net = torch.nn.Linear(columns.num_features, 1)
    for weight in net.parameters():
        torch.nn.init.constant_(weight, 0.125)
    model, method = pb.BNN(net, likelihood=pb.Gaussian()), pb.MAP(epochs=20)
    return pb.fit(model, (x, y), method, preprocessing=columns, checkpoint=folder).predict(x)


@pytest.fixture
def old(tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures/table-checkpoints-v1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_a_tables_checkpoint_of_format_1_resumes_to_the_predictions_that_it_gave(old):
    prediction = old_fit(old / "plain")
    got = torch.stack([prediction.mean, prediction.std])
    np.testing.assert_allclose(got, np.loadtxt(old / "predictions.txt"), rtol=1e-4, atol=1e-3)


def test_a_checkpoint_whose_columns_are_now_read_otherwise_says_what_to_do(old):
    with pytest.raises(pb.FormatError, match="finish it with that release"):
        old_fit(old / "subjects", subjects=True)
