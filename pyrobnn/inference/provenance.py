"""Tracing which rows each part of a finished fit depends on, for certificates and scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyrobnn.data.rows.provenance import Exposure, Provenance
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.prior_sources import Whitened, prior_start, sources
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.priors.learned import Inherited
from pyrobnn.network import scaling
from pyrobnn.network.copying import attributes_of
from pyrobnn.network.initialization import fresh_weights
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.exposures import encoding_of, exposure_to
from pyrobnn.posterior.io.architecture import tensors_of
from pyrobnn.tensor_files import same_values

_TRIAL_ROWS, _TRIAL_STARTS = 64, 4
_OUTLIERS = 30
_ELSEWHERE = "the network came with values, which may have been fitted to any rows"

# Saved files hold these words.
NO_RECORD = "has no record of the rows that it saw"
ONLY_ENCODED = "it has no record of its rows"  # marks the rows of a preprocessing


def check_encoding(model: BNN, preprocessing: Preprocessing | None) -> None:
    """Raise if a learned prior's weights expect inputs that were encoded in another way."""
    for source in sources(model):
        known = {e.encoding for e in source.seen if e.rows is not None or e.withheld}
        if known and encoding_of(preprocessing) not in known:
            raise IncompatibleError(
                "The prior was learned under another preprocessing, so its weights expect other "
                "inputs. Give this fit the source's, preprocessing=source.preprocessing, and "
                "data in the form that the source had."
            )


def trace_provenance(
    given: BNN,
    fitted: Posterior,
    data: Sequence[Rows],
    *,
    pretrained: bool,
    init: Posterior | None,
) -> Provenance:
    """Work out which rows each part of a finished fit depends on.

    Args:
        given: The model as `fit` got it, bound to the data.
        fitted: The posterior, with its preprocessing.
        data: The training rows, and any validation rows.
        pretrained: As in `fit`.
        init: As in `fit`.
    """
    preprocessing = fitted.preprocessing
    seen = [exposure for rows in data for exposure in exposure_to(rows, preprocessing)]
    start = []
    if init is not None:
        start = _behind(init.model, f"init= {NO_RECORD}")
    elif pretrained or _fits_already(given, data[0]):
        start = [Exposure("", doubt="the network was trained before it came to fit")]
    elif name := _unlike_fresh(given):
        start = [Exposure("", doubt=f"{name!r} came to fit with values that may be trained")]

    learned = [exposure for source in sources(given) for exposure in source.seen]
    priors = given.plan.values()
    if any(isinstance(prior, Whitened) and prior.source is None for prior in priors):
        learned.append(Exposure("", doubt="its mean and covariance were given as numbers"))
    prior = _of("The prior", learned)
    if given.provenance is not None:
        prior += _of("The model, which an earlier fit settled,", _behind(given, ""))
    module = given.network.module
    before, after = tensors_of(module), tensors_of(fitted.model.network.module)
    handed = {} if init is None else init.start(0)
    cleared = _blank_statistics(module) | prior_start(given)  # the prior answers for its own

    def behind(names: Iterable[str]) -> Iterator[Exposure]:
        """Tell where tensors came from by whose values they ended with."""
        for name in names:
            if _holds(cleared, name, after[name]):
                continue
            if _holds(handed, name, after[name]):
                yield from start
            elif _holds(before, name, after[name]):
                yield Exposure("", doubt=_ELSEWHERE)
            else:
                yield from seen + start

    prior += _of("The Point() weights", behind(given.point_names()))
    buffers = dict(module.named_buffers())
    buffers.pop(scaling.UNFOLDABLE, None)
    for source in sources(given):
        units = scaling.among(source.buffers)
        cleared |= {n: units[n] for n in units.keys() & after.keys() if _holds(units, n, after[n])}
    if given.provenance is None:  # so any units that it was not handed were measured by this fit
        measured = scaling.among(buffers).keys() - handed.keys() - cleared.keys()
        prior += _of("The standardising of raw inputs", seen if measured else [])
        buffers = {name: buffer for name, buffer in buffers.items() if name not in measured}
    prior += _of("The network's buffers", behind(buffers))
    if attributes_of(module):
        prior.append(Exposure("The tensors that layers hold as attributes", doubt=_ELSEWHERE))
    if any(type(one) is Frozen for one in priors):
        prior.append(Exposure("The Frozen() weights", doubt=_ELSEWHERE))
    if preprocessing is not None:
        rows, encoding = preprocessing.fingerprints(), encoding_of(preprocessing)
        prior.append(Exposure("The preprocessing", rows, encoding, ONLY_ENCODED))
    return Provenance(tuple(prior), tuple(seen + _of("The start", start)))


def of_given_draws(rows: Rows) -> Provenance:
    """Return what is known of draws that were made elsewhere from these rows."""
    unknown = Exposure("The prior", doubt="the draws were made outside fit")
    return Provenance((unknown,), tuple(exposure_to(rows, None)))


def _behind(model: BNN, doubt: str) -> list[Exposure]:
    known = model.provenance
    return [Exposure("", doubt=doubt)] if known is None else [*known.prior, *known.posterior]


def _of(part: str, exposures: Iterable[Exposure]) -> list[Exposure]:
    """Credit exposures to one part, without repeats."""
    distinct = {
        (id(exposure.rows), exposure.withheld, exposure.doubt): exposure for exposure in exposures
    }
    return [replace(exposure, part=part) for exposure in distinct.values()]


def _holds(state: Mapping[str, Tensor], name: str, value: Tensor) -> bool:
    return name in state and same_values(state[name].to(value), value)


def _blank_statistics(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of norm layers whose statistics were never trained."""
    return {
        name: buffer
        for prefix, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and layer.running_mean is not None
        and not layer.running_mean.any()
        for name, buffer in layer.named_buffers(prefix)
    }


@torch.no_grad()
def _fits_already(model: BNN, rows: Rows) -> bool:
    """Tell whether a classifier's own weights play a part, and look trained.

    They do if they are far better than chance, with larger outputs than fresh weights give. A
    small network may be born lucky, but not that confident.
    """
    replaced = all(isinstance(prior, Whitened | Inherited) for prior in model.plan.values())
    if replaced or model.likelihood.task != "classification":
        return False
    network, likelihood = model.network, model.likelihood
    if network.has_adapters:
        return True
    chosen = torch.linspace(0, len(rows) - 1, min(len(rows), _TRIAL_ROWS)).long()
    x, y = rows.select(chosen.to(network.device) if rows.in_memory else chosen)
    output = network({}, x)
    y = likelihood.align(output, y)
    values = likelihood.initialize(output, y)
    score, chance = (likelihood.log_prob(o, y, values).mean() for o in (output, 0 * output))
    fresh = (network(fresh_weights(network), x) for _ in range(_TRIAL_STARTS))
    return bool(score > 0.6 * chance) and all(output.norm() > 2 * other.norm() for other in fresh)


@torch.no_grad()
def _unlike_fresh(model: BNN) -> str | None:
    """Name a tensor of a classifier's start that its layer's constructor would not give.

    This notices a trained body under a new head, whose outputs are at chance. Of two draws from
    one initialiser, the k largest entries all belong to the first with a chance of at most 2⁻ᵏ.
    """
    taken = Whitened | Frozen
    names = [n for b, prior in model.plan.items() if not isinstance(prior, taken) for n in b.shapes]
    if not names or model.likelihood.task != "classification":
        return None
    weights = model.network.weights
    try:
        fresh = fresh_weights(model.network)
    except (AttributeError, RuntimeError, TypeError):  # a reset_parameters of the user's own
        return names[0]
    for name in names:
        if (
            weights[name].numel()
            and (weights[name].abs() > fresh[name].abs().max()).sum() >= _OUTLIERS
        ):
            return name
    return None
