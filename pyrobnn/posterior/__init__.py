"""Posteriors: what you predict with, save and diagnose."""

from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.classification import ClassificationPrediction
from pyrobnn.posterior.distribution import DistributionPrediction
from pyrobnn.posterior.draws import DrawsPosterior
from pyrobnn.posterior.gaussian import GaussianPosterior
from pyrobnn.posterior.mean_field import MeanFieldPosterior
from pyrobnn.posterior.mixture import MixturePosterior
from pyrobnn.posterior.predictive_draws import PredictiveDraws
from pyrobnn.posterior.record import Record
from pyrobnn.posterior.regression import RegressionPrediction
from pyrobnn.posterior.stacked import StackedPosterior
from pyrobnn.posterior.storage import load
from pyrobnn.posterior.transfer import centered_prior

__all__ = [
    "ClassificationPrediction",
    "DistributionPrediction",
    "DrawsPosterior",
    "GaussianPosterior",
    "MeanFieldPosterior",
    "MixturePosterior",
    "Posterior",
    "PredictiveDraws",
    "Record",
    "RegressionPrediction",
    "StackedPosterior",
    "centered_prior",
    "load",
]
