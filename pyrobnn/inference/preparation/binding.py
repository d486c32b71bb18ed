"""From the arguments of `fit` to a model and rows that suit each other, and have been checked."""

from typing import Any, NamedTuple

import torch

from pyrobnn import distributed
from pyrobnn.data.rows.rows import Rows, digest_of
from pyrobnn.data.tables.copula import spans
from pyrobnn.data.tables.preprocessing import Preprocessing, preprocess
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import checks
from pyrobnn.inference.preparation.standardizing import describe_units, standardized
from pyrobnn.inference.prior_sources import sources
from pyrobnn.models import BNN, LogNormal, NegativeBinomial, Poisson
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.network import scaling
from pyrobnn.network.probe import Probe, probe_network
from pyrobnn.posterior import Posterior


class Bound(NamedTuple):
    """A model with its column names and units settled, and the rows as it reads them."""

    model: BNN
    rows: Rows
    valid: Rows | None
    probe: Probe
    digest: int
    notes: list[str]


def bind_data(
    model: BNN,
    data: Any,
    valid: Any,
    preprocessing: Preprocessing | None,
    *,
    pretrained: bool,
    init: Posterior | None,
    standardize: bool,
    exact: bool,
) -> Bound:
    """Check the data and the network. The arguments are those of `fit`, and two more.

    Args:
        standardize: Whether data far from unit scale may be standardised.
        exact: Whether the method needs gradients to be true derivatives.
    """
    if distributed.world_size() > 1:  # a script rarely seeds the network that each rank builds
        state = model.network.own_state()
        model = model.with_weights(distributed.broadcast(state, model.network.device))
    model = model.replace()
    if init is not None:  # its weights are for its own order of columns
        model.labels = init.model.labels
    elif earlier := sources(model):  # as are a learned prior's, if the columns are the same
        model.labels = earlier[0].labels.recurring_in(data) | model.labels
    data = preprocess(data, preprocessing)
    rows = model.rows(data)
    if isinstance(model, PyroModel):
        rows, model.labels = model.rows(rows.tensors()), rows.labels
        rows.labels = model.labels
    model, probe, digest = checks.bind_rows(model, rows, pretrained)
    if standardize and not isinstance(model, PyroModel):  # whose priors are in the user's units
        raw, encoded = model, preprocessing is not None
        model = standardized(
            raw, data, rows, probe, pretrained=pretrained, init=init, encoded=encoded
        )
        if model is not raw:
            rows = model.rows(data)
            probe, digest = probe_network(model.network, next(rows.batches(2))[0]), digest_of(rows)
    if preprocessing is not None and preprocessing.exposure is not None:
        model = _exposed(model, preprocessing)
        probe = probe_network(model.network, next(rows.batches(2))[0])
    notes = []
    if not isinstance(model, PyroModel):  # whose gradients were checked site by site
        notes = checks.check_gradients(model, rows, probe, pretrained=pretrained, exact=exact)
    valid_rows = None if valid is None else model.rows(preprocess(valid, preprocessing))
    if valid_rows is not None:
        checks.check_valid(model, valid_rows)
    if pretrained or init is not None:
        model = model.for_trained()
    return Bound(model, rows, valid_rows, probe, digest, [*describe_units(model), *notes])


def _exposed(model: BNN, table: Preprocessing) -> BNN:
    """Return the model whose mean is proportional to the table's exposure."""
    if not isinstance(model.likelihood, LogNormal | NegativeBinomial | Poisson):
        raise IncompatibleError(
            f"An exposure needs a BNN under NegativeBinomial(), Poisson() or LogNormal(), not "
            f"{model.likelihood!r}."
        )
    marks = torch.zeros(table.num_features)
    marks[next(at for column, at in spans(table.columns) if column.name == table.exposure)] = 1
    units = scaling.among(dict(model.network.template.named_buffers()))
    return model.replace(network=model.network.scaled(units | {scaling.EXPOSURE: marks}))
