import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, Normal

from pyrobnn.posterior import ClassificationPrediction, RegressionPrediction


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
