"""Posteriors: what you predict with, save and diagnose."""

from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.centered import centered_prior
from pyrobnn.posterior.forms.draws import DrawsPosterior
from pyrobnn.posterior.forms.gaussian import GaussianPosterior
from pyrobnn.posterior.forms.joint import JointGaussianPosterior
from pyrobnn.posterior.forms.mean_field import MeanFieldPosterior
from pyrobnn.posterior.forms.mixture import MixturePosterior
from pyrobnn.posterior.forms.stacked import StackedPosterior
from pyrobnn.posterior.loading import load
from pyrobnn.posterior.predictions.classification import ClassificationPrediction
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.predictions.regression import RegressionPrediction
from pyrobnn.posterior.record import Record

__all__ = [
    "ClassificationPrediction",
    "DrawsPosterior",
    "GaussianPosterior",
    "JointGaussianPosterior",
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
