import numpy as np
import pytest
import torch
from scipy import stats

import pyrobnn as pb
from pyrobnn.diagnostics.guarantees.conformal import conformalize
from tests import problems
from tests.diagnostics import linear

TRAIN = linear.regression_rows(30, 0)
LABELLED = linear.classification_rows(10, 0)


def covered(conformal, x, y):
    if conformal.post.task == "classification":
        return conformal.sets(x)[torch.arange(len(y)), y]
    low, high = conformal.interval(x)
    return (low <= y) & (y <= high)


def overconfident(task):
    if task == "regression":
        return linear.point_posterior(TRAIN, noise=0.05), linear.regression_rows
    post = linear.classification_posterior(LABELLED, sharpness=8.0, shape=(1, 2))
    return post, linear.classification_rows


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_coverage_of_a_wrong_posterior_has_the_law_of_an_order_statistic(task):
    # Given 12 calibration rows, the coverage at 0.8 is Beta(11, 2): its mean is 11/13, and an
    # order statistic one lower or higher would give 0.77 or 0.92.
    post, rows = overconfident(task)
    test, (x, y) = rows(1000, 1), rows(12 * 150, 2)
    shares = [
        float(covered(conformalize(post, data, 0.8), *test).double().mean())
        for data in zip(x.split(12), y.split(12), strict=True)
    ]
    assert np.mean(shares) == pytest.approx(11 / 13, abs=0.035)
    assert np.std(shares) == pytest.approx(stats.beta(11, 2).std(), rel=0.25)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize(("count", "level", "rank"), [(9, 0.9, 9), (99, 0.55, 55), (20, 0.9, 19)])
def test_the_threshold_is_exactly_the_finite_sample_quantile(task, count, level, rank):
    post, rows = overconfident(task)
    data = rows(count, 3)
    assert covered(conformalize(post, data, level), *data).sum() == rank


def test_intervals_keep_their_relative_widths_and_each_output_gets_a_factor():
    x, y = problems.regression(60, 2)
    model = pb.BNN(problems.small_net(2), likelihood=pb.Gaussian(0.3))
    post = pb.fit(model, (x[:21], y[:21]), problems.QUICK["laplace"])
    data = x[21:], y[21:] * torch.tensor([1.0, 30.0])
    conformal = conformalize(post, data)
    assert covered(conformal, *data).sum(0).tolist() == [36, 36]
    (low, high), (own_low, own_high) = conformal.interval(x), post.predict(x).interval(0.9)
    ratio = ((high - low) / (own_high - own_low)).float()
    torch.testing.assert_close(ratio, conformal.threshold.float().expand_as(ratio))
    assert conformal.threshold[1] > 10 * conformal.threshold[0]


def test_refusals_say_what_would_work():
    post, few = linear.point_posterior(TRAIN), linear.regression_rows(18, 1)
    with pytest.raises(pb.DataError, match=r"at least 19 calibration rows.*at most 18/19"):
        conformalize(post, few, 0.95)
    with pytest.raises(pb.DataError, match="was fitted to"):
        conformalize(post, (TRAIN[0].flip(0), TRAIN[1].flip(0)))
    with pytest.raises(pb.DataError, match="NaN in row 0"):
        conformalize(post, (few[0], few[1] * torch.nan))
    with pytest.raises(pb.SettingError, match="between 0 and 1"):
        conformalize(post, few, 90)
    with pytest.raises(pb.IncompatibleError, match=r"call interval\(x\)"):
        conformalize(post, few).sets(few[0])


def test_counts_get_whole_ends_even_where_the_posterior_is_sure_of_zero():
    x = problems.regression(219)[0]
    y = torch.poisson(x[:, 0].exp() + 1)
    model = pb.BNN(problems.small_net(), likelihood=pb.Poisson())
    post = pb.fit(model, (x[:20], torch.zeros(20)), pb.MAP(epochs=60, lr=0.3))
    assert (post.predict(x).interval(0.5)[1] == 0).all()
    low, high = conformalize(post, (x[20:], y[20:]), 0.5).interval(x)
    assert (high == y[20:].kthvalue(100).values).all()
    assert (low == 0).all()


def test_ignored_labels_calibrate_nothing():
    x, y = torch.randn(50, 2, 3), torch.randint(3, (50, 2))
    model = pb.BNN(torch.nn.Linear(3, 3), likelihood=pb.Categorical(-1, ignore_index=-100))
    post = pb.fit(model, (x[:10], y[:10]), pb.MAP(epochs=2))
    x, y = x[10:], y[10:]
    y[19:, 0], y[5:, 1] = -100, -100
    with pytest.warns(pb.PyroBNNWarning, match="2 positions, 1 have under 9 labels"):
        sets = conformalize(post, (x, y)).sets(x)
    assert sets[torch.arange(19), 0, y[:19, 0]].sum() == 18
    assert sets[:, 1].all()
