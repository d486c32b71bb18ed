"""The one face of every posterior."""

import copy
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import (
    Inputs,
    call_with,
    check_finite,
    concatenate,
    in_batches,
    map_inputs,
    named_parts,
    num_rows,
    take,
    wants_graph,
)
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.rows.provenance import seal
from pyrobnn.data.rows.rows import Rows, digest_of
from pyrobnn.data.rows.sources import collected
from pyrobnn.data.tables.names import listing
from pyrobnn.data.tables.preprocessing import (
    Encoded,
    Preprocessing,
    preprocess,
    raw_pair,
    refuse_unknown,
)
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.models import BNN, NextToken
from pyrobnn.models.display import Printed, Summary
from pyrobnn.models.likelihoods.censored import bounds_of
from pyrobnn.models.sites import Values
from pyrobnn.models.units import result_dtype
from pyrobnn.network.indices import check_indices, checking_indices
from pyrobnn.network.probe import Probe
from pyrobnn.network.switches import check_device, full_precision
from pyrobnn.posterior import tokens
from pyrobnn.posterior.exposures import exposure_to
from pyrobnn.posterior.io import packing
from pyrobnn.posterior.io.packing import Saved
from pyrobnn.posterior.networks import run_networks
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.predictions.readout import Prediction, Readout
from pyrobnn.posterior.record import Record
from pyrobnn.posterior.serving.members import SERVED, SERVED_HEADS, Member, Sampled
from pyrobnn.posterior.serving.module import ServedPosterior
from pyrobnn.posterior.tables import forecasting, predicting
from pyrobnn.posterior.transfer import BASELINE, LearnedPrior, PriorBuilder
from pyrobnn.settings import Count, NonNegative, Positive, check

DEFAULT_DRAWS = 400
_OUTPUT_BUDGET = 2**25  # outputs held at once, over draws and rows
_DRAW_BUDGET = 2**22  # weights drawn at once


FORMS: dict[str, type["Posterior"]] = {}
"""Every form that has been defined, by the name that its files hold."""


class Scales(NamedTuple):
    """What calibration sets: factors on the outputs' mean, on their spread, and on the noise."""

    mean: float = 1.0
    spread: float = 1.0
    noise: float = 1.0


class Posterior(Printed, ABC):
    """What `fit` returns: predict with it, draw from it, save it and diagnose it.

    If it was fitted with `preprocessing`, inputs and targets are given raw and results come in
    the target's units. The same `seed` gives the same networks whatever the inputs, so a row's
    prediction does not depend on the rows beside it.

    A new form sets `form`, and defines `sample_chunks`. If it holds anything beside the model, it
    also defines `state`.

    Attributes:
        model: The model, with whatever the fit settled: tuned priors, `Point()` weights, buffers.
        target_shape: The shape of one row's targets.
        record: The settings, cost and caveats of the fit.
        preprocessing: How table columns become inputs, or `None`.
        sample_stats: The sampler's statistics, each of shape (chain, draw, ...).
        has_chains: Whether the draws are Markov chains, for which R-hat and ESS mean something.
    """

    form: ClassVar[str]
    logit_scale: float = 1.0
    held_out: Any = None  # while an ensemble is fitted, a member's outputs on rows it has not seen

    def __init_subclass__(cls) -> None:
        if "form" in vars(cls):
            FORMS[cls.form] = cls

    def __init__(self, model: BNN, target_shape: tuple[int, ...]) -> None:
        self.model, self.target_shape = model, target_shape
        self.record = Record(method=self.form)
        self.preprocessing: Preprocessing | None = None
        self.sample_stats: Values = {}
        self.has_chains = False

    def _summary(self) -> Summary:
        """Return what printing shows: the cost and caveats of the fit, and the model."""
        record, notes = self.record, list(self.record.notes)
        title = f"Posterior from {record.method}: {record.num_data:,} rows, {record.seconds:.3g} s"
        if self.preprocessing is not None:
            used = [column.name for column in self.preprocessing.columns if column.num_features]
            notes.insert(0, f"Predicts {self.preprocessing.target} from {listing(used, 12)}.")
        return Summary(title, notes, record.warnings, parts=[self.model._summary()])

    @property
    def task(self) -> str:
        """Either "regression" or "classification"."""
        return self.model.likelihood.task

    def predict(self, x: Any, *, num_samples: int | None = None, seed: int = 0) -> Any:
        """Return the predictive distribution of the targets at the rows of `x`.

        The result carries gradients with respect to `x` if `x` requires them.

        Args:
            x: Inputs as in `fit`, or a labelled `Dataset` or `DataLoader`, read in stored order.
            num_samples: How many draws to average. Left out, it is all that are stored, or 100
                sampled networks (6 of adapters or a language model), or
                as many as a Monte Carlo link needs.
            seed: Chooses the draws.
        """
        check("num_samples", num_samples, Count | None)
        if self.preprocessing is not None and not isinstance(x, Encoded):
            return predicting.predict(self, x, num_samples, seed).labelled(self.model.labels.at(x))
        parts: list[Any] = []
        network, seen = self.model.network, 0
        for inputs in self._read(x, with_indices=False):
            with checking_indices(network, inputs, seen), self._running(inputs) as probe:
                seen += num_rows(inputs)
                if isinstance(self.model.likelihood, NextToken):
                    draws, shifts = self.networks(num_samples, seed), self.model.shifts_labels
                    size = max(1, _OUTPUT_BUDGET // probe.output[0].numel())
                    parts += [
                        tokens.predict(draws, rows, shifts) for rows in in_batches(inputs, size)
                    ]
                    continue
                size = max(1, _OUTPUT_BUDGET // (probe.output[0].numel() * (num_samples or 500)))
                for rows in in_batches(inputs, size):
                    parts.append(self._predict(rows, probe, num_samples, seed))
        prediction = (parts[0] if len(parts) == 1 else type(parts[0]).join(parts)).labelled(
            self.model.labels.at(x)
        )
        return prediction if self._units is None else prediction.rescaled(*self._units)

    def generate(
        self,
        x: Any,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.7,
        top_k: int = 50,
        eos_token_id: int | Sequence[int] | None = None,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> tokens.Generation:
        """Continue prompts under `NextToken`; return new `tokens`, `entropy`, `mutual_information`.

        Args:
            x: Token ids (rows, tokens), or a tokenizer's result, padded on either side.
            max_new_tokens: The most to write.
            temperature: Sharpens the choice of a token, but not its entropy. 0 takes the likeliest.
            top_k: How many of the likeliest tokens may be chosen.
            eos_token_id: Ends a row. Left out, it is that of a transformers model.
            num_samples: How many drawn networks to average; by default 6.
            seed: Chooses them, and the tokens.
        """
        if not isinstance(self.model.likelihood, NextToken):
            raise IncompatibleError("generate needs a model with the likelihood NextToken().")
        for name, count in (("max_new_tokens", max_new_tokens), ("top_k", top_k)):
            check(name, count, Count)
        check("temperature", temperature, NonNegative)
        check("num_samples", num_samples, Count | None)
        generator = seeds.generator(seed, "tokens", device=self.model.network.device)
        with torch.no_grad():
            draws, prompt = self.networks(num_samples, seed), concatenate(list(self._read(x)))
            options = max_new_tokens, temperature, top_k, eos_token_id
            return tokens.generate(draws, prompt, *options, generator)

    def networks(self, count: int | None, seed: int) -> list[tokens.Drawn]:
        """Draw a few real networks, or all that are stored if those are fewer."""
        count = min(count or tokens.DRAWS, math.prod(self.draw_shape(count or tokens.DRAWS)))
        sets = [
            dict(zip(weights, one, strict=True))
            for weights in map(self.model.weights, self.sample_chunks(count, seed))
            for one in zip(*weights.values(), strict=True)
        ] or [{}]
        return [tokens.Drawn(1 / len(sets), self.model.network, w, self.logit_scale) for w in sets]

    def forecast(
        self, x: Any, y: Any, *, rows: Any = None, num_samples: int | None = None, seed: int = 0
    ) -> Any:
        """Predict rows of a table with a time column, each given the targets at earlier times.

        It differs from `predict` only after the training times, and only if the fit found that
        errors persist. Each group is a series of its own.

        Args:
            x: Raw rows, in any order.
            y: Their targets, with NaN for those that are not known.
            rows: The rows to predict, as a mask or by position. Left out, all.
            num_samples: As for `predict`, and so is `seed`.
        """
        check("num_samples", num_samples, Count | None)
        if self.preprocessing is None or self.preprocessing.time is None:
            raise IncompatibleError("forecast needs a fit whose preprocessing has a time column.")
        return forecasting.forecast(self, x, y, rows, num_samples, seed)

    def predictive_draws(
        self, x: Any, *, num_samples: int | None = None, seed: int = 0
    ) -> PredictiveDraws:
        """Return each draw's own prediction: real chains in order, or else one chain.

        Each draw is one function, the same for any `x` under the same seed.
        """
        check("num_samples", num_samples, Count | None)
        if self.preprocessing is not None:
            draws = predicting.predictive_draws(self, x, num_samples, seed)
        else:
            chains, count = self.draw_shape(num_samples)
            outputs, values = self.drawn_outputs(x, chains * count, seed)
            draws = self.readout.in_chains(outputs, values, chains, self._units)
        draws = replace(draws, shifts_labels=self.model.shifts_labels)
        return draws.labelled(self.model.labels.at(x))

    def sample_functions(self, x: Any, n: int, *, seed: int = 0) -> Tensor:
        """Evaluate `n` posterior functions at `x`: means or logits, of shape (n, rows, ...).

        The same `n` and seed give the same functions, so Thompson sampling can optimise over `x`.
        """
        outputs = self.predictive_draws(x, num_samples=n, seed=seed).outputs.flatten(0, 1)
        order = torch.randperm(len(outputs), generator=seeds.generator(seed, "functions"))
        return outputs[order[torch.arange(n) % len(outputs)]]

    def sample(self, n: int, *, seed: int = 0) -> Values:
        """Draw `n` values of every latent site, stacked along a first axis."""
        check("n", n, Count)
        chunks = list(self.sample_chunks(n, seed))
        return self.model.named({n: torch.cat([chunk[n] for chunk in chunks]) for n in chunks[0]})

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        """Draw `n` state dicts, each of which loads into the network and takes the user's units.

        Raises:
            IncompatibleError: If no weights of the network give the posterior's functions.
        """
        self.model.require_network("post.weights")
        weights = self.model.weights(self.sample(n, seed=seed))
        drawn = ({name: value[at] for name, value in weights.items()} for at in range(n))
        return [self.model.state_dict(one, self.logit_scale) for one in drawn]

    def observed(self, data: Any) -> tuple[Any, Tensor]:
        """Split labelled data into an `x` for `predict` and numeric targets for `log_prob`."""
        if self.record.censoring is not None:
            x, bounds = self.bounds(data)
            if count := int(torch.ne(*bounds.T).sum()):
                raise DataError(
                    f"{count:,} of these targets are censored, and this needs exact ones. "
                    f"diagnostics.evaluate gives the log score of censored rows."
                )
            return x, bounds[:, 0]
        if self.preprocessing is not None:
            x, y = raw_pair(data)
            targets = self.preprocessing.observed(y).to(self.model.network.device)
            if len(x) != len(targets):
                raise DataError(f"x has {len(x)} rows but y has {len(targets)}.")
            return x, targets
        x, y = self.model.rows(data).observed(self.model.likelihood.ignore_index)
        return x, self.model.raw_targets(y)

    def bounds(self, data: Any) -> tuple[Any, Tensor]:
        """Split data like those of a censored fit into `x` and the targets' bounds, (N, 2)."""
        (x, y), table, limits = raw_pair(data), self.preprocessing, self.record.censoring or {}
        if table is not None and (table.event or table.censored):
            return x, table.bounds(x, y).to(self.model.network.device)
        y = as_tensor(y, "y").to(self.model.network.device)
        if y[0].numel() == 1 and all(limit is None for limit in limits.values()):
            y = y.reshape(-1, 1).expand(-1, 2)
        return x, bounds_of(y, **limits)

    def was_fitted_on(self, data: Any) -> bool:
        """Tell whether `data` are the training rows, in any order."""
        rows = self.model.rows(preprocess(data, self.preprocessing))
        return len(rows) == self.record.num_data and digest_of(rows) == seal(
            self.record.data_digest
        )

    def as_prior(
        self, temperature: float | None = None, *, fresh_head: bool = False
    ) -> LearnedPrior:
        """Return this Laplace or mean-field posterior as the `prior` of the next task's `BNN`.

        It is exact for full and diagonal posteriors, and has a `kl_error` for Kronecker ones.
        `Point()` and `Frozen()` weights come along frozen, and the likelihood's noise does not.

        Args:
            temperature: Multiplies the covariance. Left out, it is 1, which gives the posterior
                itself. For a certificate, give `record.fitting_temperature`.
            fresh_head: Give the last layer `Isotropic()`, as it gets anyway if its shape changes.
        """
        self.model.require_network("as_prior")
        check("as_prior(temperature=...)", temperature, Positive | None)
        with torch.no_grad(), torch.inference_mode(False):
            builder = PriorBuilder(self.model, self.start(0), float(temperature or 1), fresh_head)
            return self._as_prior(builder)

    def to_module(
        self, x: Any = None, *, num_samples: int | None = None, seed: int = 0
    ) -> ServedPosterior:
        """Return a plain module for serving, which passes `torch.export`.

        It takes the network's own arguments: for a table, `post.preprocessing.inputs(rows)`. Where
        it cannot compute what `predict` does, it holds a few fixed draws, and has their `error`.

        Args:
            x: Some inputs, on which to measure the module's `gaps` to `predict`.
            num_samples: How many draws. Left out, 32 networks or 256 last layers.
            seed: Chooses the draws.
        """
        check("num_samples", num_samples, Count | None)
        if isinstance(self.model.likelihood, NextToken):
            num_samples = num_samples or tokens.DRAWS
        with torch.no_grad(), torch.inference_mode(False):
            module = ServedPosterior(self._served(num_samples, seed), self.readout.class_dim)
            if x is not None:
                inputs, expected = concatenate(list(self._read(x))), self.predict(x, seed=seed)
                module.gaps = {
                    name: float((result - getattr(expected, name)).abs().max())
                    for name, result in call_with(module, inputs).items()
                }
        return module

    def update(self, data: Any, *, seed: int = 0) -> Self:
        """Return a new posterior that has also seen these rows. It needs none of the old ones.

        The priors' scales and the noise stay as they are. A Laplace posterior takes one step of
        Bayes' rule in its linearised network, which is exact for a linear model. A sampler's draws
        are resampled by their likelihood, which works only while enough of them count.

        Raises:
            IncompatibleError: If this form of posterior cannot take these rows in.
        """
        started, table = time.perf_counter(), self.preprocessing
        if table is not None:
            refuse_unknown(table, raw_pair(data)[0], "Leave such rows out, or fit again.")
        if self.record.censoring is not None or (table is not None and table.weight):
            raise IncompatibleError("update takes no censored or weighted rows; fit again.")
        if isinstance(self.model.likelihood, NextToken):
            raise IncompatibleError("update takes no language model; fit again.")
        rows = self.model.rows(preprocess(data, table))
        with torch.no_grad(), torch.inference_mode(False):
            self._check_new(rows)
            other = self._taking_in(rows, seed)
        other.model = other.model.replace()
        if (known := self.model.provenance) is not None:
            seen = (*known.posterior, *exposure_to(rows, table))
            other.model.provenance = replace(known, posterior=seen)
        other.record = replace(
            other.record.noting(f"An update took in {len(rows):,} more rows."),
            num_data=self.record.num_data + len(rows),
            data_digest=0,  # of all rows, which would need the old ones
            seconds=self.record.seconds + time.perf_counter() - started,
        )
        return other

    def save(
        self, path: str | os.PathLike[str], *, row_hashes: bool = False, frozen: bool | None = None
    ) -> None:
        """Write one safetensors file, which `pyrobnn.load` opens.

        Args:
            path: The file to write.
            row_hashes: Keep a hash of each row behind the fit, so that `certify` and the checks
                of held-out rows work in full after a reload. Whoever has the file can then test
                whether a given row was used.
            frozen: Whether to store `Frozen()` weights. If not, the file has their digest, and
                `load` needs a network that holds them. Left out, it is so for a peft model.
        """
        check("frozen", frozen, bool | None)
        check("row_hashes", row_hashes, bool)
        packing.write(path, *packing.pack(self, row_hashes, frozen))

    @abstractmethod
    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        """Yield `count` draws of every site, a few at a time, stacked along a first axis."""

    def state(self) -> tuple[dict[str, Any], Values]:
        """Return what `save` must store beside the model, as JSON and as tensors."""
        return {}, {}

    @classmethod
    def restore(cls, saved: Saved) -> "Posterior":
        """Rebuild it. By default, all that `state` returned goes to the constructor, by name."""
        return cls(saved.model, saved.target_shape, **saved.state, **saved.tensors())

    @property
    def parts(self) -> Sequence["Posterior"]:
        """The posteriors that it is made of, which a file holds in place of its model."""
        return ()

    @property
    def derived_weights(self) -> Sequence[str]:
        """The network's weights that `start` computes from `state`, which a file leaves out."""
        return ()

    @property
    def readout(self) -> Readout:
        """How the network's outputs become predictions."""
        return Readout(self.model.likelihood, self.target_shape)

    def start(self, index: int) -> Values:
        """Return the weights and buffers at which chain or member `index` of a new fit starts."""
        return self.model.network.state_dict({})

    def count_parameters(self) -> int:
        """Count the numbers that the fit produced and that predictions need."""
        weights = self.model.network.weights
        points = [weights[name] for name in self.model.point_names()]
        return sum(tensor.numel() for tensor in (*points, *self.state()[1].values()))

    def calibrated(self, scales: Scales) -> Self:
        """Return a copy under these factors. Real networks take only the one on their logits."""
        other = copy.copy(self)
        other.logit_scale = self.logit_scale * scales.mean
        other.record = self.record.with_settings(logit_scale=other.logit_scale)
        return other

    def draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        """Return the chains and the draws per chain of `predictive_draws`."""
        return 1, num_samples or DEFAULT_DRAWS

    def drawn_outputs(self, x: Any, count: int, seed: int) -> tuple[Tensor, Values]:
        """Return `count` draws of the output, (count, rows, ...), and of the named parameters."""
        parts = []
        for inputs in self._read(x):
            with self._running(inputs) as probe:
                part, values = self._outputs(inputs, probe, count, seed)
                parts.append(part)
        return torch.cat(parts, 1), values

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        """Return the parts of `to_module`, each with its share."""
        chunks = list(
            self.sample_chunks(count or (SERVED_HEADS if self.record.head else SERVED), seed)
        )
        return [
            (1.0, Sampled(self, {n: torch.cat([c[n] for c in chunks]) for n in chunks[0]}, False))
        ]

    def _taking_in(self, rows: Rows, seed: int) -> Self:
        """Do the work of `update`, on checked rows."""
        raise IncompatibleError(
            f"update needs a posterior from Laplace on a BNN, or from a sampler; this one is from "
            f"{self.record.method}. Fit all rows with init=post."
        )

    def _check_new(self, rows: Rows) -> None:
        likelihood, seen = self.model.likelihood, 0
        for x, y in rows.batches(rows.pass_size()):
            check_finite(named_parts(x), seen)
            check_indices(self.model.network, x, seen)
            likelihood.check_known(y, seen)
            likelihood.check(self._probe(x).output, y, seen)
            if not likelihood.counted(y).all():
                raise DataError("update takes no missing or ignored targets; leave such rows out.")
            seen += len(y)

    def _kept(self, key: Any, draw: Callable[[], Any]) -> Any:
        """Return `draw()`, or what it gave last time if the key and the network are the same."""
        key, last = (key, self.model.network), vars(self).get("_last_drawn")
        if last is None or last[0] != key:
            with torch.no_grad(), torch.inference_mode(False):
                last = self._last_drawn = key, draw()
        return last[1]

    def _probe(self, x: Inputs) -> Probe:
        """Return the network's probe, which is kept for the next inputs of the same form."""
        parts = named_parts(x) if not isinstance(x, Collated) else {}
        form = torch.is_grad_enabled(), *((n, p.shape[1:], p.dtype) for n, p in parts.items())
        kept = vars(self).get("_probed")
        if not parts or kept is None or kept[0] is not self.model.network or kept[1] != form:
            probe = self.model.probe(take(x, slice(2)))
            if getattr(self.model.likelihood, "class_dim", 1) is None:  # no fit has seen labels
                self.model.likelihood.resolve(probe.output, None)
            zeros = probe.output.new_zeros(()).expand_as(probe.output)
            blank = replace(probe, output=zeros)  # it holds no row
            kept = self._probed = self.model.network, form, blank
        return kept[2]

    def _as_prior(self, builder: PriorBuilder) -> LearnedPrior:
        raise IncompatibleError(
            f"Only Laplace and mean-field VI give a Gaussian that can serve as a prior, and this "
            f"posterior is from {self.record.method}. {BASELINE}"
        )

    @property
    def _units(self) -> tuple[Tensor, Tensor, torch.dtype] | None:
        """The targets' shift and scale, if they were standardised, and the dtype of results."""
        units = self.model.target_units
        return None if units is None else (*units, result_dtype(units, self.model.network.dtype))

    @contextmanager
    def _running(self, x: Inputs) -> Iterator[Probe]:
        """Set the modes in which to predict at `x`, and yield the network's probe."""
        check_device(None)
        with torch.set_grad_enabled(wants_graph(x)), full_precision(self.model.network.device):
            yield self._probe(x)

    def _chunk_size(self) -> int:
        return max(1, min(_DRAW_BUDGET // max(1, self.model.num_random), 128))

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        count = num_samples or (tokens.DRAWS if self.model.network.has_adapters else 100)
        return self.readout.from_draws(*self._outputs(x, probe, count, seed))

    def _outputs(self, x: Inputs, probe: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        """Do as `drawn_outputs`, for checked inputs."""
        outputs, values = self._unscaled_outputs(x, probe, count, seed)
        return outputs if self.logit_scale == 1 else outputs * self.logit_scale, values

    def _unscaled_outputs(
        self, x: Inputs, probe: Probe, count: int, seed: int
    ) -> tuple[Tensor, Values]:
        return run_networks(self.model, self.sample_chunks(count, seed), x, probe)

    def _read(self, x: Any, with_indices: bool = True) -> Iterator[Inputs]:
        """Yield checked inputs: all at once, or a batch at a time from a dataset."""
        if self.preprocessing is not None:
            batches: Any = [self.model.inputs(self.preprocessing.inputs(x))]
        elif isinstance(x := collected(x), Rows | Dataset | DataLoader):
            rows = self.model.rows(x, needs_targets=False)
            size = rows.pass_size()
            batches = (inputs for inputs, _ in rows.batches(size))
        else:
            batches = [self.model.inputs(x)]
        seen = 0
        self.model.network.base.check(self.model.network.template)
        for inputs in batches:
            if not num_rows(inputs):
                raise DataError("x has no rows.")
            check_finite(named_parts(map_inputs(Tensor.detach, inputs)), seen)
            if with_indices:
                check_indices(self.model.network, inputs, seen)
            seen += num_rows(inputs)
            yield inputs
