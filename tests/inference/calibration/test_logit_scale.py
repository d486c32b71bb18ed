import math

import pytest
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import pyrobnn as pb
from pyrobnn.inference.calibration.held_out import HeldOut
from pyrobnn.inference.calibration.stage import calibrate
from pyrobnn.inference.laplace import mode
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.predictions.readout import Readout
from tests import problems

TUNE = pb.MAP(logit_scale="tune")


def identity(size, likelihood):
    net = nn.Linear(size, size, bias=False)
    net.weight.data = torch.eye(size)
    return net, pb.BNN(net, likelihood=likelihood)


def test_the_closed_form_for_one_logit():
    def slope(scale):  # of 99 rows' NLL, 60 of them with the label 1, plus log(scale)²
        return 2 * (99 * expit(2 * scale) - 60) + 2 * math.log(scale) / scale

    data = torch.full((99, 1), 2.0), (torch.arange(99) < 60).long()
    post = pb.fit(identity(1, pb.Bernoulli())[1], data, TUNE, pretrained=True, valid=data)
    assert post.logit_scale == pytest.approx(brentq(slope, 0.01, 10), rel=1e-3)


def test_recovers_the_true_factor_and_keeps_it_when_saved(tmp_path):
    x, (net, model) = 4 * torch.randn(5000, 3), identity(3, pb.Categorical())
    y = torch.distributions.Categorical(logits=0.4 * x).sample()
    post = pb.fit(model, (x[:9], y[:9]), TUNE, pretrained=True, valid=(x, y))
    scale = post.record.settings["logit_scale"]
    assert scale == pytest.approx(0.4, rel=0.06)
    post.save(tmp_path / "post")
    again = pb.load(tmp_path / "post", net)
    torch.testing.assert_close(again.predict(x).probs, (scale * x).softmax(1))
    torch.testing.assert_close(again.sample_functions(x, 1)[0], scale * x)


def test_rows_without_a_mistake_do_not_give_certainty():
    x, y = problems.classification(30)
    post = pb.fit(identity(3, pb.Categorical())[1], (x, y), TUNE, pretrained=True, valid=(x, y))
    assert 1 < post.logit_scale < 20


def test_training_holds_rows_out_for_it():
    net, likelihood, data = problems.task("categorical", 100)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), data, pb.MAP(epochs=30, logit_scale="tune"))
    assert post.logit_scale > 1 and "15 held-out rows" in post.record.notes[0]


def test_refusals():
    with pytest.raises(pb.SettingError, match="valid="):
        pb.fit(identity(3, pb.Categorical())[1], problems.classification(), TUNE, pretrained=True)
    with pytest.raises(pb.IncompatibleError, match="for classification"):
        pb.fit(problems.linear_model(), (problems.X, problems.Y), TUNE)
    with pytest.raises(pb.SettingError, match="'tune'"):
        pb.MAP(logit_scale="auto")


def noisy_classes(rows):
    x = torch.randn(rows, 8)
    return x, torch.distributions.Categorical(logits=3 * x[:, :3].sin()).sample()


def laplace_members(data, **options):
    model = pb.BNN(pb.MLP(8, 3, hidden=[24]), likelihood=pb.Categorical())
    method = pb.Ensemble(method=pb.Laplace(structure="kron", training=pb.MAP(epochs=20)), size=3)
    return pb.fit(model, data, method, **options)


def test_a_members_factor_moves_its_mean_logits_alone():
    x, y = noisy_classes(100)
    member = laplace_members((x, y)).members[0]
    sharper = member.calibrated(Scales(1.5))
    (mean, covariance), (new_mean, new_covariance) = member.joint(x[:4]), sharper.joint(x[:4])
    torch.testing.assert_close(new_mean, 1.5 * mean)
    torch.testing.assert_close(new_covariance, covariance, atol=1e-4, rtol=1e-3)
    assert sharper.record.settings["logit_scale"] == sharper.predictive.logit_scale
    assert sharper.model.plan == member.model.plan


@pytest.mark.parametrize("factor", [0.02, 30.0])
def test_logits_that_are_far_off_are_brought_back(factor):
    x = 2 * torch.randn(4000, 3)
    y = torch.distributions.Categorical(logits=x).sample()
    model, valid = identity(3, pb.Categorical())[1], (x / factor, y)
    post = pb.fit(model, (x[:9], y[:9]), TUNE, pretrained=True, valid=valid)
    assert post.logit_scale == pytest.approx(factor, rel=0.06)


@pytest.mark.parametrize("link", ["mc", None], ids=["moments", "draws"])
def test_a_regressions_noise_and_spread_are_told_apart(link):
    mean, deviation = torch.randn(6000, 1), 0.5 * torch.rand(6000, 1)
    y = mean + 1.6 * deviation * torch.randn_like(mean) + 0.3 * torch.randn_like(mean)
    nodes = torch.special.ndtri(0.5 + (torch.arange(32) + 0.5) / 64)[:, None, None]
    spread = deviation.square()[..., None].double() if link else nodes * deviation
    values = {"noise_scale": torch.tensor([0.5])}
    scales = calibrate([HeldOut(Readout(pb.Gaussian(), (1,)), [(mean, spread, y)], values, link)])
    assert scales == pytest.approx((1, 1.6, 0.6), rel=0.1)


def test_an_ensemble_is_calibrated_as_a_whole(tmp_path):
    train, (x, y) = noisy_classes(150), noisy_classes(2000)
    post = laplace_members(train, valid=(x, y))

    def nll(factor):
        parts = [member.calibrated(Scales(factor)).predict(x).probs for member in post.members]
        return nn.functional.nll_loss(torch.stack(parts).mean(0).log(), y)

    assert nll(1.0) < min(nll(0.92), nll(1.08))
    assert "suits their average on 2,000 held-out rows" in post.record.notes[0]
    post.save(tmp_path / "post")
    torch.testing.assert_close(pb.load(tmp_path / "post").predict(x).probs, post.predict(x).probs)


def test_members_hold_out_the_same_rows(monkeypatch):
    held, hold_out = [], mode.hold_out

    def spy(*arguments):
        held.append((parts := hold_out(*arguments))[1].tensors()[0])
        return parts

    monkeypatch.setattr(mode, "hold_out", spy)
    post = laplace_members(noisy_classes(100))
    assert len(held) == 3 and all(rows.equal(held[0]) for rows in held)
    assert "on 15 held-out rows" in post.record.notes[0]
    assert all(member.held_out is None for member in post.members)


@pytest.mark.parametrize("part", ["train", "valid"])
def test_members_are_compared_only_on_the_same_augmentation(part):
    def notes(generator):
        def jitter(rows):
            x, y = default_collate(rows)
            return x + torch.randn(x.shape, generator=generator), y

        loader = DataLoader(TensorDataset(*noisy_classes(40)), 40, collate_fn=jitter)
        given = (
            {"data": noisy_classes(40), "valid": loader} if part == "valid" else {"data": loader}
        )
        return laplace_members(**given).record.notes

    assert "suits their average" in notes(None)[0]
    assert not notes(torch.Generator().manual_seed(0))


@pytest.mark.parametrize("validates", [False, True])
def test_many_classes_are_tuned_without_a_covariance_for_each_row(validates, monkeypatch):
    y = torch.randint(100, (1300,))
    x = torch.randn(100, 10)[y] + 0.4 * torch.randn(1300, 10)
    model = pb.BNN(pb.MLP(10, 100, hidden=[24]), likelihood=pb.Categorical())
    one = pb.Laplace(structure="kron", mc_samples=2, training=pb.MAP(epochs=40, batch_size=200))
    valid = (x[1000:1100], y[1000:1100]) if validates else None
    with monkeypatch.context() as patch:
        patch.delattr(
            "pyrobnn.curvature.structures.base.Covariance._finish"
        )  # forms classes² numbers a row
        post = pb.fit(model, (x[:1000], y[:1000]), pb.Ensemble(method=one, size=2), valid=valid)
    assert "suits their average" in post.record.notes[0]
    log_probs = post.predict(x[1100:]).log_probs
    scores = [nn.functional.cross_entropy(f * log_probs, y[1100:]) for f in (0.5, 1, 2)]
    assert scores[1] < min(scores[0], scores[2], 0.7)
