"""Tracing which rows each part of a finished fit depends on, for certificates."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyrobnn import seeds
from pyrobnn.data.inputs import take
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.provenance import Exposure, Provenance, fingerprints
from pyrobnn.data.rows import Rows
from pyrobnn.errors import warn
from pyrobnn.inference.inheriting import Whitened, prior_start, sources
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.priors.learned import Inherited
from pyrobnn.network.initialization import fresh_weights
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.architecture import attributes_of, tensors_of

_TRIAL_ROWS, _TRIAL_STARTS = 64, 4
_OUTLIERS = 30
_ELSEWHERE = "the network came with values, which may have been fitted to any rows"


def exposure_to(rows: Rows, preprocessing: Preprocessing | None) -> list[Exposure]:
    """Return the fingerprints of these rows, with a doubt if they change from read to read."""
    batches = (x for x, _ in rows.batches(rows.pass_size()))
    found = [Exposure("", fingerprints(batches), encoding_of(preprocessing))]
    if not rows.in_memory and _changes(rows):
        doubt = "a dataset changes its rows at random, so they cannot be recognised"
        found.append(Exposure("", doubt=doubt))
    return found


def _changes(rows: Rows) -> bool:
    """Read some rows twice in a batch, under two seeds: a loader's workers start each pass anew."""
    count, reads = min(len(rows), 16), []
    twice = rows.subset(torch.arange(count).repeat(2))
    for seed in range(2):
        with seeds.seeded(seed, "reads"):
            x = next(twice.batches(2 * count))[0]
        reads += [fingerprints([take(x, half)]) for half in (slice(count), slice(count, None))]
    return not all(read.equal(reads[0]) for read in reads)


def encoding_of(preprocessing: Preprocessing | None) -> str:
    """Return a name that equal preprocessings share."""
    if preprocessing is None:
        return ""
    return hashlib.sha256(repr(preprocessing.columns).encode()).hexdigest()[:16]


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
    seen = [found for rows in data for found in exposure_to(rows, preprocessing)]
    start = []
    if init is not None:
        start = _behind(init.model, "init= has no record of the rows that it saw")
    elif pretrained or _fits_already(given, data[0]):
        start = [Exposure("", doubt="the network was trained before it came to fit")]
    elif name := _unlike_fresh(given):
        start = [Exposure("", doubt=f"{name!r} came to fit with values that may be trained")]

    learned = [found for source in sources(given) for found in source.seen]
    if any(e.rows is not None and e.encoding != encoding_of(preprocessing) for e in learned):
        warn(
            "The prior was learned under another preprocessing, so its weights expect other "
            "inputs. Pass the source's to this fit: preprocessing=source.preprocessing."
        )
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
    prior += _of("The network's buffers", behind(dict(module.named_buffers())))
    if attributes_of(module):
        prior.append(Exposure("The tensors that layers hold as attributes", doubt=_ELSEWHERE))
    if any(type(one) is Frozen for one in priors):
        prior.append(Exposure("The Frozen() weights", doubt=_ELSEWHERE))
    if preprocessing is not None:
        rows, doubt = preprocessing.fingerprints(), "it has no record of its rows"
        prior.append(Exposure("The preprocessing", rows, encoding_of(preprocessing), doubt))
    return Provenance(tuple(prior), tuple(seen + start))


def _behind(model: BNN, doubt: str) -> list[Exposure]:
    known = model.provenance
    return [Exposure("", doubt=doubt)] if known is None else [*known.prior, *known.posterior]


def _of(part: str, exposures: Iterable[Exposure]) -> list[Exposure]:
    """Credit exposures to one part, without repeats."""
    distinct = {(id(found.rows), found.doubt): found for found in exposures}
    return [replace(found, part=part) for found in distinct.values()]


def _holds(state: Mapping[str, Tensor], name: str, value: Tensor) -> bool:
    return name in state and state[name].to(value).equal(value)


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
    chosen = torch.linspace(0, len(rows) - 1, min(len(rows), _TRIAL_ROWS)).long()
    x, y = rows.select(chosen.to(network.device) if rows.in_memory else chosen)
    output = network({}, x)
    y = likelihood.align(output, y)
    values = likelihood.initialize(output, y)
    own, chance = (likelihood.log_prob(o, y, values).mean() for o in (output, 0 * output))
    fresh = (network(fresh_weights(network), x) for _ in range(_TRIAL_STARTS))
    return bool(own > 0.6 * chance) and all(output.norm() > 2 * other.norm() for other in fresh)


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
    own = model.network.weights
    try:
        fresh = fresh_weights(model.network)
    except (AttributeError, RuntimeError, TypeError):  # a reset_parameters of the user's own
        return names[0]
    for name in names:
        if own[name].numel() and (own[name].abs() > fresh[name].abs().max()).sum() >= _OUTLIERS:
            return name
    return None
