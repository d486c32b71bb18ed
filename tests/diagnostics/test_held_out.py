import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.data.rows.provenance import Exposure, row_hashes
from pyrobnn.diagnostics import compare, conformalize, report, stack, sweep
from pyrobnn.diagnostics.held_out import recall
from pyrobnn.diagnostics.overlap import overlap
from tests import problems

X, Y = problems.regression(400)
MAP, LAPLACE = pb.MAP(epochs=2), pb.Laplace(training=pb.MAP(epochs=2))


def rows(start, stop):
    return X[start:stop], Y[start:stop]


def model(prior=None):
    return pb.BNN(problems.small_net(), prior or pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))


def fit(data, method=MAP, prior=None, **options):
    return pb.fit(model(prior), data, method, **options)


def reloaded(post, folder, **options):
    post.save(folder / "post.safetensors", **options)
    return pb.load(folder / "post.safetensors", problems.small_net())


def leaves_out(count, total):
    return pytest.warns(pb.PyroBNNWarning, match=f"^{count} of these {total} rows are left out")


def progressive(first, second, **options):
    earlier = pb.fit_progressive(model(), first, MAP)
    return pb.fit_progressive(model(), second, MAP, earlier=earlier, **options)


SEEN, OTHER = rows(0, 100), rows(300, 400)
ROUTES = {
    "training": lambda: fit(SEEN),
    "valid": lambda: fit(OTHER, valid=SEEN),
    "init": lambda: fit(OTHER, init=fit(SEEN)),
    "init in other units": lambda: fit(OTHER, init=fit((SEEN[0], SEEN[1] / 2))),
    "prior": lambda: fit(OTHER, prior=fit(SEEN, LAPLACE).as_prior()),
    "shares": lambda: stack({"a": fit(OTHER), "b": fit(OTHER, seed=1)}, SEEN),
    "member": lambda: stack({"a": fit(SEEN)}, OTHER),
    "earlier column": lambda: progressive(SEEN, OTHER),
    "later column": lambda: progressive(OTHER, SEEN),
    "later column's valid": lambda: progressive(OTHER, OTHER, valid=SEEN),
}


@pytest.mark.parametrize("route", ROUTES)
def test_compare_scores_only_rows_that_no_posterior_has_seen(route):
    posts = {"clean": fit(OTHER), "leaky": ROUTES[route]()}
    with leaves_out(50, 110):
        table = compare(posts, rows(50, 160))
    assert table.attrs == {"rows": 60, "left_out": 50, "held_out": True}
    for name, post in posts.items():
        nll = -post.predict(X[100:160]).log_prob(Y[100:160]).mean()
        assert table.nll[name] == pytest.approx(float(nll), rel=1e-5)
    with pytest.raises(pb.DataError, match="All 50 rows are among those that 'leaky'"):
        compare(posts, rows(50, 100))


def test_one_seen_row_is_found_in_any_container():
    post, (x, y) = fit(SEEN), rows(99, 140)
    listed = DataLoader(list(zip(x, y, strict=True)), 16)
    for data in ((x.double().numpy(), y.tolist()), TensorDataset(x, y), listed):
        with leaves_out(1, 41):
            assert compare({"a": post}, data).attrs["rows"] == 40


def test_the_report_says_how_many_rows_it_left_out(tmp_path):
    frame, target = pd.DataFrame(X.numpy(), columns=list("abc")), pd.Series(Y.numpy())
    # Its means and scales come from all rows, which makes none of them seen.
    encoding = pb.Preprocessing.learn(frame, target, "regression")
    post = fit((frame[:100], target[:100]), preprocessing=encoding)
    with leaves_out(100, 200):
        found = report({"a": post}, (frame[:200], target[:200]), tmp_path / "report.html")
    assert "on 100 held-out rows" in found.verdict[0]
    assert "100 of these 200 rows are left out" in found.path.read_text()


def test_stack_and_conformalize_use_only_unseen_rows():
    posts = {"a": fit(SEEN), "b": fit(OTHER, seed=1)}
    with leaves_out(50, 110):
        stacked = stack(posts, rows(50, 160))
    assert stacked.shares == pytest.approx(stack(posts, rows(100, 160)).shares)
    assert stacked.was_fitted_on(rows(100, 160))
    with leaves_out(50, 110):
        conformal = conformalize(posts["a"], rows(50, 160))
    assert conformal.num_rows == 60
    assert conformal.threshold == conformalize(posts["a"], rows(100, 160)).threshold


def test_a_sweep_leaves_training_rows_out_of_a_test_set():
    trained, grid = model(), {"prior_precision": [1.0]}
    with leaves_out(50, 110):
        found = sweep(trained, SEEN, {"mixed": rows(50, 160), "new": rows(100, 160)}, grid)
    assert found.nll.sel(shift="mixed").item() == pytest.approx(found.nll.sel(shift="new").item())


def test_old_inputs_with_new_targets_are_new_rows():
    head = fit(SEEN, prior=pb.LastLayer())
    table = compare({"a": fit(SEEN), "head": head}, (SEEN[0], SEEN[1] + 0.1 * torch.randn(100)))
    assert table.attrs == {"rows": 100, "left_out": 0, "held_out": True}


def test_seen_rows_are_found_by_their_targets_where_all_inputs_recur():
    post = fit((X[:100].sign(), Y[:100]))
    assert compare({"a": post}, (X[100:].sign(), Y[100:])).attrs["left_out"] == 0
    with leaves_out(50, 110):
        compare({"a": post}, (X[50:160].sign(), Y[50:160]))


def test_rows_that_recur_by_chance_are_kept_and_a_leak_among_them_is_refused():
    x, y = (2 * X).round(), (X[:, 0] > 0).long()
    classifier = pb.BNN(nn.Linear(3, 1), likelihood=pb.Bernoulli())
    post = pb.fit(classifier, (x[:200], y[:200]), MAP)
    assert compare({"a": post}, (x[200:], y[200:])).attrs["rows"] == 200
    with pytest.raises(pb.DataError, match="cannot be told from new rows"):
        compare({"a": post}, (x[:220], y[:220]))


@pytest.mark.parametrize(("old", "new"), [(30, 300), (300, 30), (300, 300)])
def test_honest_splits_of_discrete_rows_are_not_taken_for_leaks(old, new):
    rng, alarms = np.random.default_rng(0), 0
    for values in (2, 10, 100, 1000):
        for _ in range(40):
            x = torch.from_numpy(rng.zipf(1.3, (old + new, 1)) % values)
            hashes = row_hashes([(x, torch.from_numpy(rng.integers(2, size=len(x))))])
            inputs, labelled = hashes[:, :old].sort().values
            alarms += overlap(hashes[:, old:], Exposure("", inputs, labelled=labelled)).seen
    assert alarms == 0


def test_copies_among_the_training_rows_hide_no_leak():
    post = fit((X[:100].repeat(3, 1), Y[:100].repeat(3)))
    with pytest.raises(pb.DataError, match="Some of these rows are among those"):
        compare({"a": post}, rows(0, 200))


def test_without_hashes_rows_are_called_held_out_only_if_train_shows_it(tmp_path):
    post, new = reloaded(fit(SEEN), tmp_path), rows(100, 160)
    verdict = " ".join(report({"a": post}, new, tmp_path / "report.html").verdict)
    assert "held-out rows" not in verdict
    assert "could not be checked" in verdict
    assert compare({"a": post}, new, train=SEEN).attrs["held_out"]
    assert not compare({"a": post}, new, train=rows(0, 99)).attrs["held_out"]
    for use in (compare, stack, lambda posts, *a, **k: conformalize(posts["a"], *a, **k)):
        with leaves_out(50, 110):
            use({"a": post}, rows(50, 160), train=SEEN)


def test_validation_rows_after_a_reload(tmp_path):
    post = fit(OTHER, valid=SEEN)
    bare = {"a": reloaded(post, tmp_path)}
    assert not compare(bare, rows(50, 160), train=OTHER).attrs["held_out"]
    with pytest.raises(pb.DataError, match="All 100 rows"):
        compare(bare, SEEN)
    recall(bare["a"], SEEN)
    with leaves_out(50, 110):
        assert compare(bare, rows(50, 160), train=OTHER).attrs["held_out"]
    with leaves_out(50, 110):
        compare({"a": reloaded(post, tmp_path, row_hashes=True)}, rows(50, 160))


def test_targets_in_raw_units_are_recognised_and_scored_in_them():
    x, y = X.sign(), 1e6 + 1e3 * Y.double()
    raw = pb.BNN(problems.small_net(), likelihood=pb.Gaussian())
    posts = {
        "a": pb.fit(raw, (x[300:], 2 * y[300:]), MAP),
        "b": pb.fit(raw, (x[:100], y[:100]), MAP),
    }
    with leaves_out(50, 110):
        table = compare(posts, TensorDataset(x[50:160], y[50:160]))
    for name, post in posts.items():
        nll = -post.predict(x[100:160]).log_prob(y[100:160]).mean()
        assert table.nll[name] == pytest.approx(float(nll), rel=1e-5)
