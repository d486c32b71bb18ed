import math

import pytest
import torch
from torch import nn

import pyrobnn as pb
from tests import problems

TUNE = pb.MAP(logit_scale="tune")


def identity(size, likelihood):
    net = nn.Linear(size, size, bias=False)
    net.weight.data = torch.eye(size)
    return net, pb.BNN(net, likelihood=likelihood)


def test_the_closed_form_for_one_logit():
    # 60 of 99 labels are 1, which smoothing turns into a share of 60.5 in 100.
    data = torch.full((99, 1), 2.0), (torch.arange(99) < 60).long()
    post = pb.fit(identity(1, pb.Bernoulli())[1], data, TUNE, pretrained=True, valid=data)
    assert post.logit_scale == pytest.approx(math.log(60.5 / 39.5) / 2, rel=1e-3)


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
