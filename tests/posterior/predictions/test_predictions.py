from functools import partial

import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, Normal

from pyrobnn import Gaussian, StudentT
from pyrobnn.posterior import ClassificationPrediction, RegressionPrediction
from pyrobnn.posterior.predictions.blend import blend_predictions
from pyrobnn.posterior.predictions.components import from_draws


@pytest.mark.parametrize("components", [1, 5, 200])
def test_a_mixture_matches_torch_and_quadrature(components):
    loc, noise = 2 * torch.randn(components, 3).double(), 0.3 + torch.rand(components, 3).double()
    weights, y = torch.rand(components).double().softmax(0), torch.randn(3).double()
    prediction = RegressionPrediction(loc, noise, weights)
    mixture = MixtureSameFamily(Categorical(weights.expand(3, -1)), Normal(loc.T, noise.T))
    assert torch.allclose(prediction.mean, mixture.mean)
    assert torch.allclose(prediction.std, mixture.stddev)
    assert torch.allclose(
        prediction.std, torch.hypot(prediction.epistemic_std, prediction.aleatoric_std)
    )
    assert torch.allclose(prediction.log_prob(y), mixture.log_prob(y))
    low, high = prediction.interval(0.8)
    assert torch.allclose(
        mixture.cdf(torch.stack([low, high])), torch.tensor([[0.1], [0.9]]).double()
    )
    grid = torch.linspace(-20, 20, 8001).double()[:, None]
    crps = torch.trapezoid((mixture.cdf(grid) - (grid >= y).double()).square(), grid, dim=0)
    assert torch.allclose(prediction.crps(y), crps, atol=3e-3)


def test_several_outputs_are_scored_jointly():
    loc, root, y = torch.randn(1, 4, 2), torch.randn(1, 4, 2, 2), torch.randn(4, 2)
    noise = torch.tensor([0.2, 0.7]).expand_as(loc)
    prediction = RegressionPrediction(loc, noise, torch.ones(1), root @ root.mT)
    expected = MultivariateNormal(loc[0], (root @ root.mT + noise.square().diag_embed())[0])
    assert torch.allclose(prediction.log_prob(y), expected.log_prob(y), rtol=1e-4)
    assert torch.allclose(prediction.std, expected.stddev)


def test_a_rows_labels_are_independent_only_given_the_draw():
    logits = torch.tensor([[9.0, -9.0], [-9.0, 9.0]])[:, None, None].expand(2, 1, 3, 2)
    prediction = ClassificationPrediction.from_logits(logits)
    assert prediction.log_prob([[1, 1, 1]]).exp().item() == pytest.approx(0.5)
    assert torch.allclose(prediction.mutual_information, torch.tensor(2.0).log(), atol=1e-5)


def test_saturated_logits_keep_a_finite_log_probability():
    prediction = ClassificationPrediction.from_logits(torch.tensor([[[0.0, 500.0]]]))
    assert prediction.log_prob([0]).item() == pytest.approx(-500)
    assert prediction.entropy.item() == 0


@pytest.mark.parametrize("kind", ["linearised", "student", "stacked"])
def test_each_column_of_targets_can_have_units_of_its_own(kind):
    generator = torch.Generator().manual_seed(0)
    loc, y = torch.randn(3, 5, 2, generator=generator), torch.randn(5, 2, generator=generator)
    root, weights = torch.randn(3, 5, 2, 2, generator=generator), torch.full((3,), 1 / 3)
    normal = RegressionPrediction(loc, torch.full_like(loc, 0.5), weights, root @ root.mT)
    student = from_draws(StudentT(scale=0.5), loc, {}, (2,), weights)
    stacked = blend_predictions([normal, student], [0.3, 0.7])
    plain = {"linearised": normal, "student": student, "stacked": stacked}[kind].rescaled(0.0, 1.0)
    shift, scale = torch.tensor([[1e6, -3.0], [300.0, 0.01]], dtype=torch.float64)
    moved, far = plain.rescaled(shift, scale), shift + scale * y
    close = partial(torch.testing.assert_close, rtol=1e-6, atol=1e-6)
    close(moved.log_prob(far), plain.log_prob(y) - scale.log().sum())
    close((moved.quantile(0.2) - shift) / scale, plain.quantile(0.2))
    close(moved.std / scale, plain.std)
    close(moved.crps(far) / scale, plain.crps(y))
    assert Gaussian(3.0).in_units_of((300.0, 0.5)) == Gaussian((0.01, 6.0))
