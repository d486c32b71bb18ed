"""A trial of a likelihood that the user wrote, so that its faults show before any training."""

import dataclasses
import json

import torch
from torch import Tensor

from pyrobnn.errors import IncompatibleError
from pyrobnn.models.likelihoods import LIKELIHOODS, Bernoulli, Categorical, Likelihood
from pyrobnn.models.likelihoods.observed import Observed
from pyrobnn.models.likelihoods.summaries import moments
from pyrobnn.settings import declare

_COPIES = 7  # a length that a real axis is unlikely to share


@torch.no_grad()
def check_own(likelihood: Likelihood, output: Tensor, y: Tensor) -> None:
    """Raise `IncompatibleError` unless the likelihood can be fitted, predicted with and saved."""
    if type(likelihood) in LIKELIHOODS.values() or isinstance(likelihood, Observed):
        return
    fault = _declaration_fault(likelihood) or _site_fault(likelihood, output)
    if fault := fault or _distribution_fault(likelihood, output, y):
        raise IncompatibleError(f"The likelihood {type(likelihood).__name__} {fault}.")


def _declaration_fault(likelihood: Likelihood) -> str | None:
    if not dataclasses.is_dataclass(likelihood):
        return "must be a @dataclass(frozen=True), so that its settings can be saved"
    if loose := vars(likelihood).keys() - {field.name for field in dataclasses.fields(likelihood)}:
        return f"has the attribute {min(loose)!r}, which would not be saved; make it a field"
    try:
        json.dumps(declare(likelihood))
    except TypeError as error:
        return f"has a field that cannot be saved ({error}); use numbers, text and lists"
    if likelihood.task != "regression" and not isinstance(likelihood, Categorical | Bernoulli):
        return (
            "sets its own task. Leave that out: a distribution over the labels 0 to K - 1 is "
            "fitted as it is, and `log_prob` gives each label's probability"
        )
    return None


def _site_fault(likelihood: Likelihood, output: Tensor) -> str | None:
    for site in likelihood.sites(output):
        if site.role != "likelihood" or len(site.shape) != 1:
            return (
                f"must declare its site with one axis and its role, as in "
                f"Site({site.name!r}, (1,), prior, 'likelihood')"
            )
    return None


def _distribution_fault(likelihood: Likelihood, output: Tensor, y: Tensor) -> str | None:
    values, shape = likelihood.typical_values(output), likelihood.target_shape(output)
    returned = likelihood.distribution(output, values)
    if returned.event_shape:
        return "must return a distribution of single entries; drop `to_event` or `Independent`"
    if likelihood.task == "regression" and len(returned.batch_shape) != output.ndim:
        return "must keep the output's axes: write output[..., :1] rather than output[..., 0]"
    if returned.batch_shape != (len(output), *shape):
        return (
            f"gives rows of shape {tuple(returned.batch_shape[1:])} where {shape} are expected; "
            f"define `target_shape` to say so"
        )
    likelihood.check(output, y)
    y = likelihood.align(output, likelihood.outcomes(y, shape))
    y = y.nan_to_num(0) if likelihood.ignore_nan else y
    expected = returned.log_prob(y)
    if not torch.allclose(likelihood.log_prob(output, y, values), expected, 1e-3, 1e-4, True):
        return "has a `log_prob` that is not its distribution's; derive it from Likelihood itself"
    if type(likelihood).gradient is not Likelihood.gradient:
        given = likelihood.gradient(output, y, values, 1.0)[0]
        derived = Likelihood.gradient(likelihood, output, y, values, 1.0)[0]
        if not torch.allclose(given, derived, 1e-3, 1e-4, True):
            return "has a `gradient` that is not its `log_prob`'s; override that and `hessian` too"
    try:
        drawn = likelihood.distribution(output.expand(_COPIES, *output.shape), values).log_prob(y)
        batches = drawn.shape == (_COPIES, *y.shape) and drawn.allclose(expected, 1e-3, 1e-4, True)
    except (RuntimeError, ValueError, IndexError):
        batches = False
    if not batches:
        return "must allow leading axes for draws: index from the end, as in output[..., :1]"
    if likelihood.task == "regression":
        try:
            moments(returned)
        except NotImplementedError:
            return (
                f"needs a distribution with `mean` and `variance`, unlike {type(returned).__name__}"
            )
        try:
            likelihood.cdf(output, y, values)
        except NotImplementedError:
            return (
                f"needs a method cdf(output, y, values) for its intervals, since "
                f"{type(returned).__name__} has none"
            )
    return None
