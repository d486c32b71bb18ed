"""Draws from outside `fit`."""

import pytest
import torch

import pyrobnn as pb
from tests.problems import X, Y, linear_model


def test_draws_predict_as_their_own_average(tmp_path):
    draws = {"weight": torch.randn(2, 9, 1, 1).double(), "bias": torch.randn(2, 9, 1).double()}
    post = pb.inference.from_draws(linear_model(), (X, Y), draws)
    post.save(tmp_path / "post")
    loaded = pb.load(tmp_path / "post", torch.nn.Linear(1, 1))
    expected = draws["weight"].mean() * X[:, 0] + draws["bias"].mean()
    torch.testing.assert_close(loaded.predict(X).mean, expected)
    assert loaded.has_chains and loaded.was_fitted_on((X, Y))
    for wrong in ({"bias": draws["bias"]}, {name: one[0] for name, one in draws.items()}):
        with pytest.raises(pb.DataError, match="group_by_chain"):
            pb.inference.from_draws(linear_model(), (X, Y), wrong)
