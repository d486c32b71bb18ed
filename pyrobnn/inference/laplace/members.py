"""One more factor on the logits of an ensemble's members, which calibrates their average.

Members that are each calibrated make an average that is underconfident, since they err on different
rows. So the factor is fitted to the average, on rows that all members held out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from pyrobnn.inference.laplace.scoring import Unseen
from pyrobnn.inference.laplace.search import best_logit_scale
from pyrobnn.models import Isotropic
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.latents import prior_precision
from pyrobnn.posterior.tempering import changed


def calibrated_together(
    members: Sequence[GaussianPosterior], unseen: Sequence[Unseen]
) -> tuple[list[GaussianPosterior], str]:
    """Return the members under the best factor on their mean logits, and a sentence about it."""

    def total_nll(factor: float) -> float:
        pairs = zip(members, unseen, strict=True)
        scores = [own.log_prob(m, factor * m.predictive.logit_scale) for m, own in pairs]
        return -float((torch.stack(scores).double().logsumexp(0) - math.log(len(scores))).sum())

    factor = best_logit_scale(total_nll)
    note = (
        f"The members' logits were scaled by a further {factor:.3g}, which suits their average on "
        f"{sum(map(len, unseen[0].targets)):,} held-out rows."
    )
    return [_sharpened(member, factor) for member in members], note


def _sharpened(member: GaussianPosterior, factor: float) -> GaussianPosterior:
    """Multiply the mean logits and keep their covariance, as `Tuned.under_logit_scale` does."""
    model, record = member.model, member.record
    scales = (prior_precision(model).rsqrt() / factor).tolist()
    priors = dict(zip(model.random_blocks(), map(Isotropic, scales), strict=True))
    sharp = changed(member, logit_scale=member.predictive.logit_scale * factor)
    sharp.model = model.replace(plan=model.plan | priors)
    sharp.curvature_scale *= factor**2
    learned = {
        "prior_scale": {block.name: prior.scale for block, prior in priors.items()},
        "curvature_factor": record.learned.get("curvature_factor", 1.0) * factor**2,
    }
    fitting = record.fitting_temperature
    sharp.record = replace(
        record,
        settings=record.settings | {"logit_scale": sharp.predictive.logit_scale},
        learned=record.learned | learned,
        fitting_temperature=fitting and min(1.0, fitting * factor**2),
    )
    return sharp
