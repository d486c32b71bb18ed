import numpy as np
import pandas as pd
import pytest
import torch

import pyrobnn as pb
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.models.nets import LSTMForecaster, TransformerClassifier
from pyrobnn.network import Network
from pyrobnn.network.initialization import fresh_weights
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.model import Model


def test_flat_steps_give_the_same_forecast():
    net, x = LSTMForecaster(3, 2, width=4, depth=2), torch.randn(5, 6, 3)
    assert torch.equal(net(x.flatten(1)), net.output(net.lstm(x)[1][0][-1]))
    with pytest.raises(DataError, match=r"shape \(17,\)"):
        net(x.flatten(1)[:, 1:])


def test_an_ensemble_member_starts_as_the_first_network_does():
    lstm = fresh_weights(Network(LSTMForecaster(3, width=2)))
    bias = lstm["lstm.bias_ih_l0"] + lstm["lstm.bias_hh_l0"]
    assert bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    table = fresh_weights(Network(TransformerClassifier(99, width=8)))["embedding.weight"]
    assert table.std() == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_nothing_and_order_does(training):
    net = TransformerClassifier(9, 3, max_tokens=6, width=8, heads=2).train(training)
    with torch.set_grad_enabled(training):
        padded = net(torch.tensor([[4, 7, 2, 0, 0, 0], [2, 7, 4, 0, 0, 0], [0] * 6]))
        torch.testing.assert_close(padded[:1], net(torch.tensor([[4, 7, 2]])))
    assert not torch.allclose(padded[0], padded[1], atol=1e-3) and padded.isfinite().all()


def test_bad_tokens_and_sizes_are_named():
    for x in (torch.ones(2, 3), torch.ones(2, 5, dtype=torch.long)):
        with pytest.raises(DataError, match="1 to 4 whole-number tokens"):
            TransformerClassifier(9, max_tokens=4)(x)
    with pytest.raises(SettingError, match="multiple of heads"):
        TransformerClassifier(9, width=10)


def fitted_and_loaded(frame, net, folder, **options):
    frame.to_csv(folder / "rows.csv", index=False)
    split = load_split(Data(source=str(folder / "rows.csv"), target="y", **options), 0)
    model, method = Model(net=net).build(split, 0), pb.MAP(epochs=60, lr=0.03)
    post = pb.fit(model, split.train, method, preprocessing=split.preprocessing)
    post.save(folder / "post.safetensors")
    return split, pb.load(folder / "post.safetensors")


def test_a_saved_forecaster_beats_persistence_in_the_targets_units(tmp_path):
    frame = pd.DataFrame({"t": range(150), "y": 500 + 100 * np.sin(np.arange(150))})
    net = {"type": "LSTMForecaster", "width": 8}
    split, post = fitted_and_loaded(frame, net, tmp_path, window=3, time="t")
    persistence = split.baselines["persistence_rmse"]
    assert persistence == pytest.approx(100 * np.sqrt(1 - np.cos(1)), rel=0.05)
    assert pb.diagnostics.evaluate(post, split.test)["rmse"] < persistence / 3
    with pytest.raises(IncompatibleError, match="takes text"):
        Model(net={"type": "TransformerClassifier"}).build(split, 0)


def test_a_saved_transformer_reads_raw_sentences(tmp_path):
    rows = [(f"{start} {word}", word) for start in ("so", "it is") for word in ("good", "bad")]
    frame = pd.DataFrame(rows * 30, columns=["review", "y"])
    net = {"type": "TransformerClassifier", "width": 8, "depth": 1}
    split, post = fitted_and_loaded(frame, net, tmp_path, text="review")
    probs = post.predict(pd.DataFrame({"review": ["So bad!", "It is GOOD."]})).probs
    assert probs.diagonal().min() > 0.8
    with pytest.raises(IncompatibleError, match="cannot read text"):
        Model().build(split, 0)
