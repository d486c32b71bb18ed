"""The prior under which a large classifier is trained on few rows."""

import math

from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN, Isotropic
from pyrobnn.models.priors.isotropic import default_scale
from pyrobnn.models.pyro_model.model import PyroModel

_ENOUGH_LABELS = 4000
_PENALTY, _SHARE = 1 / 48, 0.1  # nats a weight at torch's initial scale; of what the labels can pay


def widened(problem: Problem) -> BNN:
    """Return the model, with scales that were left out widened if its mode would predict nothing.

    A deep network needs weights of some size in every layer. Where they cost more under the prior
    than the labels pay, at most log(classes) nats each, the mode is the origin. So the variances
    grow until the initial weights cost a tenth of that, or act as they would on 4,000 labels.
    """
    model = problem.model
    if isinstance(model, PyroModel) or not model.is_open_classifier():
        return model
    logits = model.likelihood.logits(problem.probe.output)[0]
    labels = len(problem.rows) * logits[..., 0].numel()
    excess = _PENALTY * model.num_random / (_SHARE * labels * math.log(logits.shape[-1]))
    if (factor := min(excess, _ENOUGH_LABELS / labels)) <= 1:
        return model
    wider = {block: Isotropic(default_scale(block) * factor**0.5) for block in model.open_blocks()}
    return model.replace(plan=model.plan | wider)
