import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from pyrobnn.diagnostics.scores import metrics
from pyrobnn.errors import DataError

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
tied_scores = st.lists(st.integers(0, 6).map(float), min_size=1, max_size=25)


def classified(rows=500, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.full(classes, 0.4), rows), rng.integers(classes, size=rows)


def test_scores_worked_by_hand():
    probs, labels = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.0, 1.0]]), [0, 1, 1, 1]
    assert metrics.accuracy(probs, labels) == 0.75
    assert metrics.brier(probs, labels) == pytest.approx((0.02 + 1.62 + 0.18) / 4)
    assert metrics.reliability(probs, labels).ece == pytest.approx((2 * 0.4 + 0.3) / 4)
    assert metrics.rmse([1.0, 2.0], [4.0, 6.0]) == pytest.approx(12.5**0.5)
    assert metrics.coverage([0.0] * 4, [1.0] * 4, [-0.1, 0.0, 1.0, 1.1]) == 0.5
    assert metrics.standard_error(np.array([1.0, 3.0])) == pytest.approx(1.0)


@pytest.mark.parametrize("classes", [2, 4])
def test_accuracy_and_brier_match_scikit_learn(classes):
    probs, labels = classified(classes=classes)
    assert metrics.accuracy(probs, labels) == sk.accuracy_score(labels, probs.argmax(1))
    expected = sk.brier_score_loss(labels, probs, scale_by_half=False)
    assert metrics.brier(probs, labels) == pytest.approx(expected, rel=1e-12)


def test_ece_matches_torchmetrics():
    functional = pytest.importorskip("torchmetrics.functional.classification")
    probs, labels = map(torch.tensor, classified())
    expected = functional.multiclass_calibration_error(probs, labels, 4, n_bins=15)
    assert metrics.reliability(probs, labels).ece == pytest.approx(float(expected), abs=1e-6)


@quick
@given(st.integers(1, 60), st.integers(2, 6), st.integers(0, 99))
def test_ece_matches_a_loop_over_bins(rows, classes, seed):
    probs, labels = classified(rows, classes, seed)
    confidence, right = probs.max(1), probs.argmax(1) == labels
    bins = [(confidence > b / 15) & (confidence <= (b + 1) / 15) for b in range(15)]
    expected = sum(abs((right[inside] - confidence[inside]).sum()) for inside in bins) / rows
    assert metrics.reliability(probs, labels).ece == pytest.approx(expected, abs=1e-12)


def test_a_probability_rounded_above_one_stays_in_the_last_bin():
    bins = metrics.reliability([[1 + 2e-7, 0.0], [1.0, 0.0], [0.95, 0.05]], [0, 0, 0])
    assert bins.count.tolist() == [3]
    assert bins.ece == pytest.approx(0.05 / 3, abs=1e-6)


def test_every_pixel_counts_as_a_prediction():
    probs, labels = classified(24)
    images = probs.reshape(2, 3, 4, -1), labels.reshape(2, 3, 4)
    assert metrics.brier(*images) == metrics.brier(probs, labels)
    assert metrics.reliability(*images).ece == metrics.reliability(probs, labels).ece


def test_half_precision_is_scored_in_float64():
    error = torch.full((4,), 300.0, dtype=torch.float16)  # its square overflows
    assert metrics.rmse(error, torch.zeros(4, dtype=torch.bfloat16)) == 300


@quick
@given(tied_scores, tied_scores)
def test_detection_matches_scikit_learn_with_ties(inside, outside):
    is_out, scores = np.array([0] * len(inside) + [1] * len(outside)), np.array(inside + outside)
    assert metrics.auroc(inside, outside) == pytest.approx(sk.roc_auc_score(is_out, scores))
    expected = sk.average_precision_score(is_out, scores)
    assert metrics.aupr(inside, outside) == pytest.approx(expected)
    fpr, tpr, _ = sk.roc_curve(1 - is_out, -scores, drop_intermediate=False)
    assert metrics.fpr95(inside, outside) == pytest.approx(fpr[tpr >= 0.95][0])


def test_large_scores_keep_their_order():
    assert metrics.auroc([20.0, 25.0], [26.0, 31.0]) == 1


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.rmse, (np.zeros((3, 1)), np.zeros(3)), r"\(3, 1\) and \(3,\)"),
        (metrics.accuracy, (np.eye(3), [0, 1]), "labels of shape"),
        (metrics.brier, (np.eye(2), [0, -1]), "from 0 to 1"),
        (metrics.accuracy, ([[np.nan, 1.0]], [0]), "NaN"),
        (metrics.auroc, ([np.nan], [1.0]), "NaN"),
        (metrics.fpr95, ([1.0], []), "at least one"),
    ],
)
def test_bad_input_is_refused(metric, arguments, message):
    with pytest.raises(DataError, match=message):
        metric(*arguments)
