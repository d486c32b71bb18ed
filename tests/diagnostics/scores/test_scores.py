import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.diagnostics import evaluate, evaluate_ood
from pyrobnn.diagnostics.scores.calibration import coverage_range, miscalibration
from pyrobnn.diagnostics.scores.evaluation import Scores
from pyrobnn.diagnostics.scores.metrics import reliability
from pyrobnn.errors import DataError, SettingError
from tests.diagnostics import linear

TRAIN, TEST = linear.regression_rows(40, 0), linear.regression_rows(200, 1)


def test_regression_scores_match_the_normal_closed_forms():
    weights = linear.conjugate(*TRAIN)[0]
    error = (TEST[1] - TEST[0] @ weights[:2] - weights[2]).numpy()
    z, edge = error / linear.NOISE, stats.norm.ppf(0.95)
    crps = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5
    expected = {
        "nll": -stats.norm.logpdf(error, scale=linear.NOISE).mean(),
        "rmse": np.sqrt(np.mean(error**2)),
        "crps": linear.NOISE * crps.mean(),
        "coverage": np.mean(np.abs(z) <= edge),
        "width": 2 * edge * linear.NOISE,
    }
    found = evaluate(linear.point_posterior(TRAIN), TEST)
    assert list(found) == list(expected)
    assert found == pytest.approx(expected, rel=1e-9)


def test_crps_of_many_draws_matches_the_pairwise_formula():
    draws = linear.exact_draws(TRAIN, 1, 200)
    x, y = 4 * TEST[0][:5], TEST[1][:5]
    means = (draws[0, :, :2] @ x.T + draws[0, :, 2:]).numpy()

    def mean_abs(loc, scale):
        return stats.foldnorm.mean(np.abs(loc) / scale, scale=scale).mean()

    spread = mean_abs(means[:, None] - means, linear.NOISE * 2**0.5)
    expected = mean_abs(means - y.numpy(), linear.NOISE) - spread / 2
    found = evaluate(linear.regression_posterior(TRAIN, draws), (x, y))["crps"]
    assert found == pytest.approx(expected, rel=1e-7)


def test_classification_averages_probabilities_over_draws():
    x, y = data = linear.classification_rows(300, 1)
    post = linear.classification_posterior(linear.classification_rows(30, 0))
    weight, bias = (post.draws[name].flatten(0, 1).double() for name in ("weight", "bias"))
    probs = (x.double() @ weight.mT + bias[:, None]).softmax(-1).mean(0).numpy()
    found = evaluate(post, data)
    assert list(found) == ["nll", "accuracy", "brier", "ece", "ambiguity"]
    assert found["nll"] == pytest.approx(sk.log_loss(y, probs), rel=1e-5)
    assert found["brier"] == pytest.approx(sk.brier_score_loss(y, probs), rel=1e-5)
    assert found["accuracy"] == sk.accuracy_score(y, probs.argmax(1))


def test_every_form_of_data_scores_the_same():
    post, (x, y) = linear.point_posterior(TRAIN), TEST
    loader = DataLoader(TensorDataset(x, y), batch_size=7, shuffle=True)
    for data in ((x.numpy(), y.numpy()), (x, y[:, None]), loader):
        assert evaluate(post, data) == pytest.approx(evaluate(post, TEST))


def test_epistemic_spread_finds_far_inputs_and_a_point_estimate_cannot():
    far = TEST[0] + 30
    found = evaluate_ood(linear.regression_posterior(TRAIN), TEST, far)
    assert (found["auroc_epistemic_std"], found["fpr95_epistemic_std"]) == (1, 0)
    assert found["mean_out_epistemic_std"] > 5 * found["mean_in_epistemic_std"]
    assert evaluate_ood(linear.point_posterior(TRAIN), TEST, far)["auroc_epistemic_std"] == 0.5


def test_ood_scores_of_a_classifier_match_scikit_learn():
    data = linear.classification_rows(100, 1)
    post, vague = linear.classification_posterior(data), 0.5 * data[0][:60]
    found = evaluate_ood(post, data, vague)
    for name in ("entropy", "mutual_information"):
        scores = torch.cat([getattr(post.predict(x), name) for x in (data[0], vague)])
        expected = sk.roc_auc_score([0] * 100 + [1] * 60, scores)
        assert found[f"auroc_{name}"] == pytest.approx(expected)
    point = linear.classification_posterior(data, shape=(1, 1), method="map")
    assert evaluate_ood(point, data, vague)["auroc_mutual_information"] == 0.5


def test_bad_input_is_named():
    post, (x, y) = linear.point_posterior(TRAIN), TEST
    with pytest.raises(DataError, match="row 3"):
        evaluate(post, (x, y.index_fill(0, torch.tensor(3), torch.nan)))
    with pytest.raises(SettingError, match="not a BNN"):
        evaluate(post.model, TEST)


@pytest.mark.parametrize(("level", "rows"), [(0.9, 1), (0.9, 30), (0.5, 1000), (0.9, 60000)])
def test_the_range_of_chance_coverage_is_binomial(level, rows):
    expected = np.array(stats.binom.interval(0.99, rows, level)) / rows
    assert coverage_range(level, rows) == pytest.approx(expected)


def simulated(rows, seed, truth=lambda confidence: confidence, pixels=1):
    """The scores of a two-class model that is right with probability truth(confidence)."""
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(0.6, 1, rows)
    labels = (rng.uniform(size=rows) > truth(confidence)).astype(int)
    probs = np.stack([confidence, 1 - confidence], -1)
    bins = reliability(np.repeat(probs, pixels, 0), np.repeat(labels, pixels))
    return Scores({}, np.zeros(rows), {}, reliability=bins)


@pytest.mark.parametrize("pixels", [1, 64])
def test_a_large_ece_on_few_rows_is_put_down_to_chance(pixels):
    scores = [simulated(50, seed, pixels=pixels) for seed in range(100)]
    assert np.mean([each.reliability.ece for each in scores]) > 0.08
    assert sum(miscalibration(each) is not None for each in scores) <= 4


@pytest.mark.parametrize(
    ("truth", "label"),
    [
        (lambda confidence: confidence - 0.05, "overconfident"),
        (lambda confidence: confidence + 0.05, "underconfident"),
        (lambda confidence: 0.8, "miscalibrated"),
    ],
)
def test_a_smaller_ece_on_many_rows_is_not(truth, label):
    assert miscalibration(simulated(5000, 0, truth)).label == label


def test_heavy_tails_show_in_the_half_intervals_though_the_wide_ones_hold():
    y = stats.t.ppf((np.arange(1000) + 0.5) / 1000, 2)
    ranks = stats.norm.cdf(y, scale=stats.t.ppf(0.95, 2) / stats.norm.ppf(0.95))
    found = miscalibration(Scores({}, np.zeros(1000), {}, ranks=ranks))
    assert (found.ideal, found.label) == (0.5, "underconfident")


def test_the_level_sets_the_intervals():
    found = evaluate(linear.point_posterior(TRAIN), TEST, level=0.5)
    assert found["width"] == pytest.approx(2 * stats.norm.ppf(0.75) * linear.NOISE)


def test_two_classes_are_also_scored_by_auroc():
    x = torch.randn(60, 2)
    y = (x[:, 0] + torch.randn(60) > 1).long()
    post = pb.fit(pb.BNN(pb.MLP(2, 1), likelihood=pb.Bernoulli()), (x, y), pb.MAP(epochs=20))
    expected = sk.roc_auc_score(y, post.predict(x).probs[:, 1])
    assert evaluate(post, (x, y))["auroc"] == pytest.approx(expected)
    assert "auroc" not in evaluate(post, (x[y == 0], y[y == 0]))
