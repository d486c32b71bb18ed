from html.parser import HTMLParser

import pandas as pd
import pytest
from torch import nn

import pyrobnn as pb
from tests import problems

NAME = "<img src=x>&\x1b"


def read(html):
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(html)
    return tags, texts


def test_names_from_the_user_stay_text():
    x, y = problems.regression()
    x, y = pd.DataFrame(x.numpy(), columns=[NAME, "b", "c"]), pd.Series(y.numpy(), name="<b>")
    net = nn.Sequential()
    net.add_module(NAME, nn.Linear(3, 1))
    preprocessing = pb.Preprocessing.learn(x, y, "regression")
    model = pb.BNN(net, likelihood=pb.Gaussian(1.0))
    post = pb.fit(model, (x, y), problems.QUICK["map"], preprocessing=preprocessing)
    for shown in (model, post):
        tags, texts = read(shown._repr_html_())
        assert tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
        assert f"{NAME}.weight" in texts
        assert "\x1b" not in repr(shown)
    assert f"Predicts <b> from {NAME}, b, c." in texts


@pytest.mark.parametrize("name", ["two outputs", "categorical", "counts"])
def test_a_prediction_shows_its_first_rows(name):
    net, likelihood, (x, y) = problems.task("gaussian" if name == "counts" else name)
    if name == "counts":
        likelihood, y = pb.Poisson(), y.abs().round()
    prediction = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), pb.MAP(epochs=1)).predict(x)
    first = prediction.entropy if name == "categorical" else prediction.mean
    lines, text = repr(prediction).splitlines(), f"{first.flatten()[1]:.5g}"
    assert len(lines) == 8
    assert text in lines[3].split()
    assert text in read(prediction._repr_html_())[1]
