"""Trial runs of a Pyro model, which find its sites and refuse what cannot be fitted soundly."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform

from pyrobnn.data.inputs.arguments import Inputs, map_inputs, take
from pyrobnn.data.tables.names import listing
from pyrobnn.errors import IncompatibleError
from pyrobnn.models.likelihoods.base import Likelihood, refuse_targets
from pyrobnn.models.likelihoods.observed import as_output, innermost, likelihood_of
from pyrobnn.models.likelihoods.summaries import cumulative, moments
from pyrobnn.models.pyro_model.program import LATENTS, Program, Variable
from pyrobnn.models.pyro_model.tracing import Choose, Trace
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.models.sites import Values
from pyrobnn.network.derivatives import FAILURES

_PRIOR_DRAWS, _FEW_ROWS = 200, 3
_MOST_SHOWN = 10_000  # entries of a site that readers see
_FAILURES = (*FAILURES, KeyError, NotImplementedError)


def discover(
    function: Callable[..., Any], x: Inputs, y: Tensor, like: Tensor
) -> tuple[Program, Values, Likelihood]:
    """Return the program, unconstrained values to start from, and the likelihood.

    Values get the dtype and the device of `like`.

    Raises:
        IncompatibleError: If the model is not one of independent rows with continuous latents.
    """
    networks: dict[str, RandomNetwork] = {}
    first, observed = _first_run(function, x, y, like, networks)
    variables = {name: _variable(name, first, networks) for name in first.free}
    program = Program(
        function=function,
        observed=observed,
        target_shape=tuple(y.shape[1:]),
        variables=variables,
        networks=networks,
        example=x,
    )
    if LATENTS not in program.layouts:
        raise IncompatibleError("The model has no latent sites, so there is nothing to infer.")
    start = {name: free.detach() for name, (free, _) in first.free.items()}
    trial = {name: value + 0.1 * torch.randn_like(value) for name, value in start.items()}
    likelihood = _check_observed(program, trial, x, y)
    _check_rows(program, trial, x, y, like)
    if not _has_one_prior(program, trial, x, y):
        program.transient["inputs"] = x
    program = _with_example(program, trial, x)
    program = replace(program, variables=_with_roles(program, trial, x, y))
    return program, start, likelihood


def from_prior(
    like: Tensor, networks: dict[str, RandomNetwork], held: Mapping[str, Tensor] | None = None
) -> Choose:
    """Choose what is `held`, a network's own weights, a parameter's first value, or else a draw."""

    def choose(site: Any, transform: Transform) -> Tensor:
        if held and site["name"] in held:
            return held[site["name"]]
        if site["type"] == "param":
            return transform.inv(site["fn"](*site["args"], **site["kwargs"]).detach()).to(like)
        for network in networks.values():
            if (own := site["name"].removeprefix(f"{network.name}.")) in {
                s.name for s in network.sites()
            } and "role" in site["infer"]:
                return transform.inv(network.initialize(network.network.weights)[own]).to(like)
        try:
            return transform.inv(site["fn"].sample()).to(like).nan_to_num(0, 50, -50)
        except NotImplementedError:  # an improper prior
            return like.new_zeros(transform.inverse_shape(site["fn"].shape()))

    return choose


def draw_priors(program: Program, start: Values, x: Inputs) -> tuple[Values, Values]:
    """Return draws from the prior: unconstrained for the user's sites, and of all that is shown."""
    variables, like = program.variables, next(iter(start.values()))
    own = [name for name in program.layouts[LATENTS].shapes if not _owner(name, program.networks)]
    shown = [name for name, v in variables.items() if v.dims is not None and v.role != "point"]
    held = {name: value for name, value in start.items() if name not in (*own, *shown)}
    x, draws = x if "inputs" in program.transient else take(x, slice(_FEW_ROWS)), []
    for _ in range(_PRIOR_DRAWS if own or shown else 0):
        trace = Trace(from_prior(like, {}, held), dict(program.networks), program.observed)
        draws.append(trace.run(program.function, x, None))
    free = {name: torch.stack([trace.free[name][0] for trace in draws]) for name in own}
    values = {name: torch.stack([trace.sites[name]["value"] for trace in draws]) for name in shown}
    return free, {name: value for name, value in values.items() if (value != value[0]).any()}


def _first_run(
    function: Callable[..., Any],
    x: Inputs,
    y: Tensor,
    like: Tensor,
    networks: dict[str, RandomNetwork],
) -> tuple[Trace, str]:
    """Run it with the targets, and find the site that holds them. Values are near zero."""
    draw = from_prior(like, networks)

    def choose(site: Any, transform: Transform) -> Tensor:
        value = draw(site, transform)
        is_drawn = site["type"] == "sample" and not _owner(site["name"], networks)
        return 0 * value if is_drawn else value

    trace = Trace(choose, networks, "", like.device).run(function, x, y)
    for name, site in trace.sites.items():
        if any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"]):
            raise IncompatibleError(
                f"The site {name!r} lies in a subsampled plate, but fit chooses the rows itself. "
                f"Write pyro.plate(name, len(x)), and give the method a batch_size."
            )
    holders = [
        name
        for name, site in trace.sites.items()
        if site["is_observed"]
        and not _is_derived(site)
        and isinstance(site["value"], Tensor)
        and site["value"].shape == y.shape
        and site["value"].to(y).equal(y)
    ]
    if len(holders) != 1:
        raise IncompatibleError(
            f"One site must observe the targets as they are, with obs=y, but "
            f"{listing(map(repr, holders)) or 'none'} do{'es' * (not holders)}. To model a "
            f"function of y, pass its values to fit, or choose a distribution such as LogNormal."
        )
    return trace, holders[0]


def _variable(name: str, trace: Trace, networks: Mapping[str, RandomNetwork]) -> Variable:
    shape, is_own = tuple(trace.free[name][0].shape), not _owner(name, networks)
    if name in trace.params:
        dims = _dims(name, trace.params[name], ()) if is_own else None
        return Variable(shape, "point", dims, "pyro.param")
    site = trace.sites[name]
    is_layer = site["fn"].event_dim > 1 or re.search(r"\.(weight|bias)\w*$", name)
    role = site["infer"].get("role", "weight" if is_layer else "parameter")
    dims = _dims(name, site["value"], site["cond_indep_stack"], site["fn"].event_dim)
    prior = type(innermost(site["fn"])).__name__
    return Variable(shape, role, dims if is_own or role == "scale" else None, prior)


def _dims(
    name: str, value: Tensor, plates: Iterable[Any], events: int = 0
) -> tuple[str, ...] | None:
    """Name each axis after its plate, or else as ArviZ would."""
    named = {value.ndim - events + plate.dim: plate.name for plate in plates if plate.vectorized}
    dims = tuple(named.get(axis, f"{name}_dim_{axis}") for axis in range(value.ndim))
    return dims if value.numel() <= _MOST_SHOWN else None


def _owner(name: str, networks: Mapping[str, RandomNetwork]) -> bool:
    """Tell whether a site or parameter belongs to one of the networks."""
    return any(
        name == network.site_name(own)
        for network in networks.values()
        for own in (*network.point_names(), *(site.name for site in network.sites()))
    )


def _is_derived(site: Any) -> bool:
    """Tell whether it comes from `pyro.deterministic` or from a reparameteriser."""
    inner = site["fn"]
    while hasattr(inner, "base_dist"):
        inner = inner.base_dist
    return site["is_observed"] and isinstance(inner, dist.Delta)


def _check_observed(program: Program, free: Values, x: Inputs, y: Tensor) -> Likelihood:
    """Return the likelihood, once it is known to give the observed site's own density."""
    name = program.observed
    site = program.trace(free, x, y).sites[name]
    entries, shape = innermost(site["fn"]), tuple(site["fn"].shape())
    kind = f"The site {name!r} is {type(entries).__name__}"
    if entries.event_shape:
        raise IncompatibleError(f"{kind}, but predictions need a distribution of single numbers.")
    if site["mask"] is not None or isinstance(entries, dist.MaskedDistribution):
        raise IncompatibleError(f"The site {name!r} is masked. Drop the masked rows instead.")
    padded = (1,) * (y.ndim - len(shape)) + shape
    if len(shape) > y.ndim or any(n not in (1, m) for n, m in zip(padded, y.shape, strict=True)):
        raise IncompatibleError(
            f"The site {name!r} has the shape {shape}, but y has {tuple(y.shape)}, so they would "
            f"broadcast. A network's output of shape (rows, 1) needs .squeeze(-1)."
        )
    try:
        unseen = program.trace(free, x).sites[name]["fn"]
    except _FAILURES as error:
        raise IncompatibleError(
            f"To predict, the model must run with y=None, but: {error}"
        ) from error
    likelihood = likelihood_of(entries)
    try:
        output, with_y = (as_output(fn, tuple(y.shape)) for fn in (unseen, site["fn"]))
        rebuilt = likelihood.distribution(output.double(), {})
        if likelihood.task == "regression":
            moments(rebuilt), cumulative(rebuilt, likelihood.align(output.double(), y))
    except _FAILURES as error:
        raise IncompatibleError(
            f"{kind}, which cannot be predicted with. That takes a class whose arg_constraints "
            f"name its arguments, and which has a mean, a variance and a cdf."
        ) from error
    if not _agree(output, program.output(free, x)):
        raise IncompatibleError(
            "The model's distributions change from call to call. Draw random numbers only by "
            "pyro.sample, and put any module of your own in evaluation mode."
        )
    if not _agree(output, with_y):
        raise IncompatibleError(f"The distribution of {name!r} reads y, which predictions lack.")
    likelihood.check(output, y)
    refuse_targets(
        y, ~entries.support.check(y).expand(y.shape), 0, f"{name!r} cannot take it there"
    )
    own = innermost(unseen).log_prob(y)
    if not _agree(own, likelihood.log_prob(output, likelihood.align(output, y), {}).view_as(own)):
        raise IncompatibleError(f"{kind}, which its arg_constraints do not describe in full.")
    return likelihood


def _check_rows(program: Program, free: Values, x: Inputs, y: Tensor, like: Tensor) -> None:
    """Refuse sites that come with the rows, and rows whose prediction depends on others."""
    rows = len(y)
    more, last = (
        torch.arange(rows + 1, device=y.device) % rows,
        torch.arange(rows, device=y.device)[-_FEW_ROWS:],
    )
    try:
        longer = _first_run(program.function, take(x, more), y[more], like, dict(program.networks))[
            0
        ]
        grown = [
            n for n, (v, _) in longer.free.items() if n not in free or v.shape != free[n].shape
        ]
        whole = program.output(free, x)
        parts = [
            (whole[some], program.output(free, take(x, some)))
            for some in (last, last[:1])
            if not grown
        ]
    except _FAILURES as error:
        raise IncompatibleError(
            f"The model must take any number of rows, so size its plate by len(x), and pass all "
            f"that has a value for each row in x. On other rows it raised: {error}"
        ) from error
    if grown:
        raise IncompatibleError(
            f"The site {grown[0]!r} has a latent value for each row, which says nothing of a new "
            f"row. Integrate it out, as StudentT and NegativeBinomial do."
        )
    if not all(_agree(*pair) for pair in parts):
        raise IncompatibleError(
            "A row's distribution changes with the rows beside it. Take means, scales and codes "
            "from the training rows once, outside the model."
        )


def _has_one_prior(program: Program, free: Values, x: Inputs, y: Tensor) -> bool:
    """Tell whether all but the observed site is the same on any rows."""
    whole = program.trace(free, x, y).log_prior()
    try:
        unseen = program.trace(free, x).log_prior()
    except _FAILURES:
        unseen = whole + math.inf
    if not _agree(whole, unseen):
        raise IncompatibleError("A prior or a factor reads y. Only the observed site may.")
    try:
        parts = (
            program.trace(free, take(x, slice(at, at + 1))) for at in {0, len(y) // 2, len(y) - 1}
        )
        sizes = {
            name: site["fn"].shape()
            for name, site in program.trace(free, x).sites.items()
            if name in free
        }
        return all(
            part.log_prior().equal(unseen)
            and all(part.sites[n]["fn"].shape() == s for n, s in sizes.items())
            for part in parts
        )
    except _FAILURES:  # a plate that is sized by the rows' groups
        return False


def _with_example(program: Program, free: Values, x: Inputs) -> Program:
    """Find made-up inputs on which its sites have their real values, and add the derived ones."""
    real = program.trace(free, x).sites
    for whole in (1, 0):

        def made_up(part: Tensor, whole: int = whole) -> Tensor:
            blank = part.new_full((2, *part.shape[1:]), whole)
            return blank.uniform_(0.1, 0.9) if part.is_floating_point() and whole else blank

        with contextlib.suppress(*_FAILURES):
            sites = program.trace(free, example := map_inputs(made_up, x)).sites
            same = {n for n in real if n in sites and _agree(real[n]["value"], sites[n]["value"])}
            if same >= program.layouts[LATENTS].shapes.keys():
                break
    else:
        raise IncompatibleError(
            "The model must run on inputs of zeros or ones, and its sites' bounds must not depend "
            "on x. Compute such bounds once, outside the model."
        )
    derived = {}
    for name, site in real.items():
        dims = _dims(name, site["value"], site["cond_indep_stack"], site["fn"].event_dim)
        if (
            name in same
            and _is_derived(site)
            and dims is not None
            and site["value"].is_floating_point()
        ):
            derived[name] = Variable(tuple(site["value"].shape), "derived", dims, "deterministic")
    return replace(program, example=example, variables=program.variables | derived)


def _with_roles(program: Program, free: Values, x: Inputs, y: Tensor) -> dict[str, Variable]:
    """Check that gradients reach what matters, and find the scales of other sites.

    A positive site is one if another site's prior changes with it, or if it multiplies a site, so
    that doubling it and halving the other changes no prediction.
    """
    leaves = {name: value.clone().requires_grad_() for name, value in free.items()}
    with torch.enable_grad():
        output = program.output(leaves, x)
        mixed = (output.nan_to_num(0, 0, 0) * torch.randn_like(output)).sum()
        slopes = torch.autograd.grad(
            mixed + 0 * leaves[next(iter(leaves))].sum(),
            list(leaves.values()),
            materialize_grads=True,
        )
    base, variables, output = program.trace(free, x), dict(program.variables), output.detach()
    for (name, value), slope in zip(free.items(), slopes, strict=True):
        if _owner(name, program.networks) and slope.any():
            continue
        moved = free | {name: value + math.log(2)}
        matters = not program.output(moved, x).equal(output)
        if matters and not slope.any():
            raise IncompatibleError(
                f"Predictions change with {name!r}, but its gradient is zero. Look for detach, "
                f"item, rounding or a comparison."
            )
        trace = program.trace(moved, x)
        if name in base.params and not matters and trace.log_prior().equal(base.log_prior()):
            raise IncompatibleError(
                f"The parameter {name!r} has no effect when it is replaced, so cannot be fitted. "
                f"In place of pyro.module or a PyroModule, use RandomNetwork(net, Point())."
            )
        is_positive = name in base.sites and _agree(
            trace.sites[name]["value"], 2 * base.sites[name]["value"]
        )
        if is_positive and variables[name].role == "parameter":
            others = [
                n for n in free if n != name and n in base.sites and variables[n].role != "scale"
            ]
            is_parent = any(
                not trace.sites[n]["fn"]
                .log_prob(trace.sites[n]["value"])
                .equal(base.sites[n]["fn"].log_prob(base.sites[n]["value"]))
                for n in others
            )
            own = (n for n in others if not _owner(n, program.networks) and matters)
            if is_parent or any(
                program.output(moved | {n: free[n] / 2}, x).allclose(output, 1e-5, 1e-6)
                for n in own
            ):
                variables[name] = replace(variables[name], role="scale")
    return variables


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    size = first.double().nan_to_num(0, 0, 0).abs().mean().nan_to_num()
    return first.double().allclose(second.to(first.device).double(), 1e-3, 1e-4 * float(size), True)
