"""Certificates: that they hold, what they pay for, and when they are refused."""

import functools
import math

import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.utils.data import DataLoader, Dataset

import pyrobnn as pb
from pyrobnn import bounds
from pyrobnn.data.rows.provenance import fingerprints
from pyrobnn.diagnostics import certify
from tests import problems
from tests.diagnostics.pages import Page
from tests.gaussians import posterior_of

X, Y = problems.classification(900, 2)
A, B, C = ((X[at : at + 300], Y[at : at + 300]) for at in (0, 300, 600))
LAPLACE = pb.Laplace(training=pb.MAP(epochs=30, lr=0.2))
FIXED = pb.Isotropic(2.0)


def fit(prior, data, method=LAPLACE, net=None, **options):
    torch.manual_seed(0)
    model = pb.BNN(net or nn.Linear(3, 1), prior, likelihood=pb.Bernoulli())
    return pb.fit(model, data, method, progress=False, **options)


def quick(post, data, **options):
    return certify(post, data, num_samples=4, **options)


@functools.cache
def learned():
    return fit(fit(FIXED, A).as_prior(), B)


class Rows(Dataset):
    def __init__(self, data, noise=0.0):
        self.data, self.noise = data, noise

    def __len__(self):
        return len(self.data[1])

    def __getitem__(self, row):
        return self.data[0][row] + self.noise * torch.randn(3), self.data[1][row]


@pytest.mark.parametrize("method", [LAPLACE, pb.VI(epochs=60, lr=0.2)], ids=["laplace", "vi"])
def test_the_parts_match_closed_forms_and_the_bound_holds(method):
    post = fit(FIXED, B, method, nn.Linear(3, 1).double())
    q = posterior_of(post)

    def gibbs(x, y):
        """The logit of a linear model is normal."""
        design = torch.cat([x, torch.ones(len(x), 1)], 1).double()
        std = ((design @ q.covariance_matrix) * design).sum(1).sqrt()
        return float(Normal(0, 1).cdf((1 - 2 * y) * (design @ q.mean) / std).mean())

    found = certify(post, B, confidence=0.9, tried=3)
    prior = MultivariateNormal(torch.zeros(4).double(), 4 * torch.eye(4).double())
    assert found.kl == pytest.approx(float(kl_divergence(q, prior)))
    assert found.sampled_error == pytest.approx(gibbs(*B), abs=0.004)
    assert gibbs(*B) < found.empirical_error < gibbs(*B) + 0.015
    expected = bounds.kl_bound(found.empirical_error, found.kl, 300, 0.08 / 3)
    assert found.bound == pytest.approx(expected)
    assert gibbs(*problems.classification(20_000, 2)) < found.bound < 0.35
    assert f"{found.kl:.1f}" in str(found)


def test_a_tuned_prior_scale_is_paid_for():
    post = fit(pb.Isotropic(), B, net=nn.Linear(3, 1).double())
    found, q = quick(post, B), posterior_of(post)
    grid = (torch.arange(-1500, 501).double() / 100).exp()
    priors = MultivariateNormal(
        torch.zeros(4).double(), scale_tril=grid[:, None, None] * torch.eye(4)
    )
    assert found.kl == pytest.approx(float(kl_divergence(q, priors).min()))
    assert found.penalty == pytest.approx(math.log(2001))
    assert quick(fit(FIXED, B), B).penalty == 0
    with pytest.raises(pb.IncompatibleError, match="an earlier fit settled, saw all 300"):
        quick(pb.fit(post.model, B, LAPLACE, progress=False), B)


@pytest.mark.parametrize("options", [{"energy": 0.5, "start": "random"}, {"energy": 0.99}])
def test_a_rank_from_the_weights_is_paid_for_whatever_the_start_and_if_dense(options):
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    post = fit(pb.LowRank(**options), B, pb.VI(epochs=1), net)
    assert quick(post, B).penalty == pytest.approx(math.log(3))


def test_a_low_rank_posterior_is_certified():
    method, prior = pb.VI(guide="singular", epochs=10), pb.LowRank(1, fallback=False)
    post = fit(prior, B, method, problems.small_net())
    assert quick(post, B).kl == post.kl_divergence() > 0


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (A, "all 300"),
        ((A[0].flip(0).double(), 1 - A[1]), "all 300"),
        ((X[:20], Y[:20]), "all 20"),
        ((X, Y), "300 of the 900"),
        ((X[299:600], Y[299:600]), "1 of the 301"),
        (Rows(A), "all 300"),
    ],
)
def test_rows_that_the_prior_saw_are_refused_whatever_is_vouched(data, text):
    with pytest.raises(pb.IncompatibleError, match=f"The prior saw {text} rows"):
        quick(learned(), data, vouch=True)


def test_the_record_survives_chains_and_files(tmp_path):
    def reloaded(post):
        post.save(tmp_path / "post", row_hashes=True)
        return pb.load(tmp_path / "post", nn.Linear(3, 1))

    assert quick(reloaded(learned()), B) == quick(learned(), B)
    assert quick(learned(), Rows(B)) == quick(learned(), B)
    last = reloaded(fit(pb.centered_prior(reloaded(learned()), 0.5), C))
    assert not quick(last, C).notes
    for data in (A, B):
        with pytest.raises(pb.IncompatibleError, match="The prior saw all"):
            quick(last, data)


@pytest.mark.parametrize("through", ["valid", "init"])
def test_a_source_also_saw_its_validation_rows_and_those_of_its_start(through):
    source = fit(FIXED, A, **{through: B if through == "valid" else fit(FIXED, B)})
    with pytest.raises(pb.IncompatibleError, match="The prior saw all"):
        quick(fit(source.as_prior(), B), B)


def test_point_weights_buffers_and_preprocessing_must_come_from_other_rows():
    method = pb.Laplace(training=pb.MAP(epochs=3))
    normed = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    for part, prior, net in (
        ("Point", pb.LastLayer(), problems.small_net()),
        ("buffers", FIXED, normed),
    ):
        post = fit(prior, A, method, net)
        with pytest.raises(pb.IncompatibleError, match=f"{part}.* saw all 300"):
            quick(post, A, vouch=True)
        assert quick(fit(post.as_prior(), B, method, net), B).bound <= 1

    x, y = pd.DataFrame(X.numpy(), columns=list("abc")), pd.Series(Y.numpy())
    encoding = pb.Preprocessing.learn(x[:310], y[:310], "classification")
    post = fit(FIXED, (x[300:], y[300:]), preprocessing=encoding)
    with pytest.raises(pb.IncompatibleError, match="The preprocessing saw 10 of the 600"):
        quick(post, (x[300:], y[300:]))
    assert quick(post, (x[310:], y[310:])).num_data == 590
    other = pb.Preprocessing.learn(x[:50], y[:50], "classification")
    with pytest.raises(pb.IncompatibleError, match="another preprocessing"):
        fit(post.as_prior(), (x[300:], y[300:]), preprocessing=other)


def test_rows_that_chose_the_vocabulary_are_refused(tmp_path):
    from pyrobnn.study.datasets import Data, load_split

    texts = [f"w{row % 7} v{row % 9}" for row in range(40)]
    pd.DataFrame({"text": texts, "y": ["a", "b"] * 20}).to_csv(tmp_path / "t.csv", index=False)
    split = load_split(Data(source=str(tmp_path / "t.csv"), target="y", text="text"), 0)
    net = nn.Sequential(nn.Embedding(20, 2), nn.Flatten(), nn.Linear(4, 1))
    post = fit(FIXED, split.train, pb.VI(epochs=1), net, preprocessing=split.preprocessing)
    with pytest.raises(pb.IncompatibleError, match="The preprocessing saw all 32"):
        quick(post, split.train)


def good_net():
    net = nn.Linear(3, 1)
    net.weight.data = torch.tensor([[-4.0, 4.0, 0.0]])
    return net


DOUBTS = {
    "given as numbers": lambda: fit(pb.MatrixNormal(torch.zeros(1, 4)), B),
    "trained elsewhere": lambda: fit(pb.centered_prior(good_net(), 1.0), B),
    "Frozen": lambda: fit({"bias": pb.Frozen(), "*": FIXED}, B),
    "Point": lambda: fit({"bias": pb.Point(), "*": FIXED}, B, pretrained=True),
    "The prior.*trained before": lambda: fit(fit(FIXED, A, pretrained=True).as_prior(), B),
    "before it came to fit": lambda: fit(fit(FIXED, A, net=good_net()).as_prior(), B),
    "at random": lambda: fit(fit(FIXED, Rows(B, 0.1), pb.VI(epochs=1)).as_prior(), B),
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_what_cannot_be_known_needs_a_voucher(reason):
    post = DOUBTS[reason]()
    with pytest.raises(pb.IncompatibleError, match=f"{reason}.*vouch=True"):
        quick(post, B)
    assert "Vouched" in quick(post, B, vouch=True).notes[0]


def test_augmentation_in_a_loaders_workers_is_noticed():
    source = fit(FIXED, DataLoader(Rows(B, 0.01), 300, num_workers=1), pb.VI(epochs=1))
    with pytest.raises(pb.IncompatibleError, match="at random"):
        quick(fit(source.as_prior(), B), B)


def test_point_weights_that_init_handed_over_have_seen_only_its_rows():
    net = problems.small_net()
    post = fit(pb.LastLayer(), B, net=net, init=fit(pb.Point(), A, pb.MAP(epochs=3), net))
    assert quick(post, B).penalty > 0
    with pytest.raises(pb.IncompatibleError, match=r"Point\(\) weights saw all"):
        quick(post, A)


def test_ignored_labels_count_for_nothing():
    labels = torch.stack([B[1], torch.full((300,), -1), 1 - B[1]], 1)
    net = nn.Sequential(nn.Linear(3, 6, bias=False), nn.Unflatten(1, (2, 3)))
    net[0].weight.data = torch.eye(3)[[0, 0, 0, 1, 1, 1]]  # each position gets B's label right
    model = pb.BNN(net, FIXED, likelihood=pb.Categorical(1, ignore_index=-1))
    method = pb.Laplace(temperature=1e-12)
    post = pb.fit(model, (B[0], labels), method, pretrained=True, progress=False)
    assert quick(post, (B[0], labels)).sampled_error == 0.5


def test_rows_without_a_label_are_left_out():
    y = torch.randint(2, (300,), generator=torch.Generator().manual_seed(0))
    y[60:] = -1
    model = pb.BNN(nn.Linear(3, 2), FIXED, likelihood=pb.Categorical(ignore_index=-1))
    found = certify(pb.fit(model, (B[0], y), LAPLACE, progress=False), (B[0], y), num_samples=100)
    assert found.num_data == 60 and found.bound > 0.5  # the labels are coin flips


def test_a_pretrained_mode_needs_no_voucher_if_every_weight_is_random():
    assert not quick(fit(FIXED, B, net=good_net(), pretrained=True), B).notes


def test_a_trained_body_under_a_new_head_needs_a_voucher():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 1))
    method = pb.VI(epochs=1)
    assert not quick(fit(fit(FIXED, A, method, net).as_prior(), B, method, net), B).notes
    net.load_state_dict(fit(FIXED, B, pb.MAP(epochs=30, lr=0.05), net).weights(1)[0])
    net[2].reset_parameters()
    with pytest.raises(pb.IncompatibleError, match=r"0\.weight.* may be trained.*vouch=True"):
        quick(fit(fit(FIXED, A, method, net).as_prior(), B, method, net), B)


def test_inputs_that_repeat_by_chance_need_a_voucher_but_are_not_refused():
    first, second = ((x.sign(), y) for x, y in (A, B))
    post = fit(fit(FIXED, first).as_prior(), second)
    with pytest.raises(pb.IncompatibleError, match="by chance"):
        quick(post, second)
    assert "void if they are copies" in quick(post, second, vouch=True).notes[-1]
    with pytest.raises(pb.IncompatibleError, match="saw all"):
        quick(post, first, vouch=True)


def test_fingerprints_read_every_entry_and_ignore_the_form():
    images = torch.eye(784).view(784, 28, 28)
    found = fingerprints([images])
    assert len(found.unique()) == 784
    padded = torch.cat([images.flatten(1), -torch.zeros(784, 3)], 1).double()
    assert fingerprints(padded.flip(0).split(100)).equal(found)


def test_members_keep_the_record_in_files_too(tmp_path):
    ensemble = fit(fit(FIXED, A).as_prior(), B, pb.Ensemble(size=2, method=LAPLACE))
    ensemble.save(tmp_path / "ensemble")
    pb.diagnostics.stack({"one": learned(), "two": learned()}, C).save(tmp_path / "stack")
    loaded, stack = (pb.load(tmp_path / name, nn.Linear(3, 1)) for name in ("ensemble", "stack"))
    for member in (*ensemble.members, *loaded.members, *stack.members.values()):
        with pytest.raises(pb.IncompatibleError, match="The prior saw all 300"):
            quick(member, A, vouch=True)


def test_what_has_no_certificate_is_refused():
    with pytest.raises(pb.IncompatibleError, match="set of draws"):
        quick(fit(FIXED, B, pb.MAP(epochs=1)), B)
    data = problems.X, problems.Y
    with pytest.raises(pb.IncompatibleError, match="regression"):
        quick(pb.fit(problems.linear_model(), data, pb.Laplace(), pretrained=True), data)
    with pytest.raises(pb.DataError, match="8 rows or more"):
        quick(learned(), (B[0][:7], B[1][:7]))
    with pytest.raises(pb.DataError, match="label"):
        quick(learned(), (B[0], B[1] + 1))
    with pytest.raises(pb.SettingError, match="confidence"):
        quick(learned(), B, confidence=95)


def test_the_report_shows_certificates_and_refusals(tmp_path):
    posts = {"learned": learned(), "again": fit(learned().as_prior(), B)}
    result = pb.diagnostics.report(posts, C, tmp_path / "report.html", train=B)
    page, expected = Page(result.path), certify(learned(), B, tried=2)
    assert "Certificates" in page.headings
    assert f"{math.ceil(expected.bound * 1e4) / 1e4:.4f}" in page.text
    assert "No certificate. The prior saw all 300 rows" in page.text
    assert any("drawn from learned errs on at most" in sentence for sentence in result.verdict)


def test_inputs_that_the_fit_standardised_by_the_rows_are_refused():
    first, second = ((200 + 50 * x, y) for x, y in (A, B))
    source = fit(pb.Isotropic(), first)
    with pytest.raises(pb.IncompatibleError, match="standardising of raw inputs saw all"):
        quick(source, first, vouch=True)
    assert not quick(fit(source.as_prior(), second), second).notes
