"""The one face of every posterior."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobnn import seeds
from pyrobnn.data.columns import listing
from pyrobnn.data.inputs import (
    Inputs,
    check_finite,
    in_batches,
    map_inputs,
    named_parts,
    num_rows,
    take,
    wants_graph,
)
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.rows import Rows, digest
from pyrobnn.errors import DataError, DivergenceError
from pyrobnn.models import BNN, Categorical
from pyrobnn.models.display import Printed, Summary, describe
from pyrobnn.models.head import Head
from pyrobnn.network.indices import check_indices
from pyrobnn.network.probe import Probe, probe
from pyrobnn.posterior.classification import ClassificationPrediction
from pyrobnn.posterior.components import Regression, from_draws
from pyrobnn.posterior.predictive_draws import PredictiveDraws
from pyrobnn.posterior.record import Record
from pyrobnn.settings import check_count

if TYPE_CHECKING:
    from pyrobnn.posterior.transfer import LearnedPrior

Prediction: TypeAlias = Regression | ClassificationPrediction
Values: TypeAlias = dict[str, Tensor]

DEFAULT_DRAWS = 400
_OUTPUT_BUDGET = 2**25  # outputs held at once, over draws and rows
_DRAW_BUDGET = 2**22  # weights drawn at once


class Posterior(Printed, ABC):
    """What `fit` returns: predict with it, draw from it, save it and diagnose it.

    If it was fitted with `preprocessing`, inputs and targets are given raw and results come in
    the target's units. The same `seed` gives the same networks whatever the inputs, so a row's
    prediction does not depend on the rows beside it.

    Attributes:
        model: The model, with whatever the fit settled: tuned priors, `Point()` weights, buffers.
        target_shape: The shape of one row's targets.
        record: The settings, cost and caveats of the fit.
        preprocessing: How table columns become inputs, or `None`.
        sample_stats: The sampler's statistics, each of shape (chain, draw, ...).
        has_chains: Whether the draws are Markov chains, for which R-hat and ESS mean something.
    """

    form: ClassVar[str]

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
        return Summary(title, notes, record.warnings, parts=[describe(self.model)])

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
                sampled networks, or as many as a Monte Carlo link needs.
            seed: Chooses the draws.
        """
        if num_samples is not None:
            check_count("num_samples", num_samples)
        parts: list[Any] = []
        for inputs in self._read(x):
            with torch.set_grad_enabled(wants_graph(inputs)):
                found = probe(self.model.network, take(inputs, slice(2)))
                size = max(1, _OUTPUT_BUDGET // (found.output[0].numel() * (num_samples or 500)))
                for rows in in_batches(inputs, size):
                    parts.append(self._predict(rows, found, num_samples, seed))
        prediction = type(parts[0]).join(parts)
        if self.preprocessing is None or self.task != "regression":
            return prediction
        return prediction.rescaled(self.preprocessing.target_shift, self.preprocessing.target_scale)

    def predictive_draws(
        self, x: Any, *, num_samples: int | None = None, seed: int = 0
    ) -> PredictiveDraws:
        """Return each draw's own prediction: real chains in order, or else one chain.

        Each draw is one function, the same for any `x` under the same seed.
        """
        if num_samples is not None:
            check_count("num_samples", num_samples)
        chains, count = self._draw_shape(num_samples)
        parts = []
        for inputs in self._read(x):
            with torch.set_grad_enabled(wants_graph(inputs)):
                found = probe(self.model.network, take(inputs, slice(2)))
                part, values = self._outputs(inputs, found, chains * count, seed)
                parts.append(part)
        raw = torch.cat(parts, 1)
        if self.task == "regression":
            mixture = self._mixture(raw, values)
            return PredictiveDraws.from_mixture(mixture, values, chains, self.preprocessing)
        logits = self._logits(raw).unflatten(0, (chains, count))
        return PredictiveDraws(logits, {}, ignore_index=self.model.likelihood.ignore_index)

    def sample_functions(self, x: Any, n: int, *, seed: int = 0) -> Tensor:
        """Evaluate `n` posterior functions at `x`: means or logits, of shape (n, rows, ...).

        The same `n` and seed give the same functions, so Thompson sampling can optimise over `x`.
        """
        outputs = self.predictive_draws(x, num_samples=n, seed=seed).outputs.flatten(0, 1)
        order = torch.randperm(len(outputs), generator=seeds.generator(seed, "functions"))
        return outputs[order[torch.arange(n) % len(outputs)]]

    def sample(self, n: int, *, seed: int = 0) -> Values:
        """Draw `n` values of every latent site, stacked along a first axis."""
        check_count("n", n)
        chunks = list(self._chunks(n, seed))
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        """Draw `n` state dicts, each of which loads into the network."""
        weights = self.model.weights(self.sample(n, seed=seed))
        state_dict = self.model.network.state_dict
        return [state_dict({name: value[at] for name, value in weights.items()}) for at in range(n)]

    def observed(self, data: Any) -> tuple[Any, Tensor]:
        """Split labelled data into an `x` for `predict` and numeric targets for `log_prob`."""
        if self.preprocessing is not None:
            x, y = raw_pair(data)
            targets = self.preprocessing.observed(y).to(self.model.network.device)
            if len(x) != len(targets):
                raise DataError(f"x has {len(x)} rows but y has {len(targets)}.")
            return x, targets
        rows = self.model.rows(data)
        try:
            return rows.tensors()
        except DataError:  # batches padded to different lengths stay batches
            return rows, torch.cat([y for _, y in rows.batches(rows.pass_size())])

    def was_fitted_on(self, data: Any) -> bool:
        """Tell whether `data` are the training rows, in any order."""
        rows = self.model.rows(preprocess(data, self.preprocessing))
        return len(rows) == self.record.num_data and digest_of(rows) == self.record.data_digest

    def as_prior(
        self, temperature: float | None = None, *, fresh_head: bool = False
    ) -> "LearnedPrior":
        """Return this Laplace or mean-field posterior as the `prior` of the next task's `BNN`.

        It is exact for full and diagonal posteriors, and has a `kl_error` for Kronecker ones.
        `Point()` and `Frozen()` weights come along frozen, and the likelihood's noise does not.

        Args:
            temperature: Multiplies the covariance; 1 gives the posterior itself. Left out, it is
                the largest up to 1 at which sampled networks fitted the training rows.
            fresh_head: Give the last layer `Isotropic()`, as it gets anyway if its shape changes.
        """
        from pyrobnn.posterior.transfer import as_prior

        return as_prior(self, temperature, fresh_head)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `pyrobnn.load` opens."""
        from pyrobnn.posterior.storage import save

        save(self, path)

    @abstractmethod
    def state(self) -> tuple[dict[str, Any], Values]:
        """Return what `save` must store beside the model, as JSON and as tensors."""

    @abstractmethod
    def start(self, index: int) -> Values:
        """Return the weights and buffers at which chain or member `index` of a new fit starts."""

    @abstractmethod
    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        """Yield `count` draws of the sites, a few at a time."""

    def _draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        """Return the chains and the draws per chain of `predictive_draws`."""
        return 1, num_samples or DEFAULT_DRAWS

    def _chunk_size(self) -> int:
        return max(1, min(_DRAW_BUDGET // max(1, self.model.num_random), 128))

    def _predict(self, x: Inputs, found: Probe, num_samples: int | None, seed: int) -> Prediction:
        return self._average(*self._outputs(x, found, num_samples or 100, seed))

    def _outputs(self, x: Inputs, found: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        """Return `count` draws of the output, (count, rows, ...), and of the likelihood's sites."""
        return self._run(self._chunks(count, seed), x, found)

    def _run(self, chunks: Iterator[Values], x: Inputs, found: Probe) -> tuple[Tensor, Values]:
        """Put drawn networks through `x`."""
        model, network, size = self.model, self.model.network, found.batch_size
        batches = in_batches(x, size)
        if model.only_head_is_random(found):
            head = Head(model, found)
            network, batches, size = head.model.network, [head.features(x)], num_rows(x) * 128
        # Mapping over draws pays only while the activations of several fit in the cache.
        together = size // min(size, num_rows(x))
        outputs, own = [], []
        for values in chunks:
            weights = model.weights(values, factored=True)
            own.append({s.name: values[s.name] for s in model.likelihood.sites(found.output)})
            count = len(next(iter(values.values()))) if values else 1
            for at in range(0, count, together):
                if together == 1 or count == 1 or not weights:
                    one = {name: weight[at] for name, weight in weights.items()}
                    output = torch.cat([network(one, batch) for batch in batches])
                    outputs.append(output.expand(min(together, count - at), *output.shape))
                else:
                    some = {name: weight[at : at + together] for name, weight in weights.items()}
                    outputs.append(torch.cat([network.map(some, batch) for batch in batches], 1))
        return torch.cat(outputs), {name: torch.cat([v[name] for v in own]) for name in own[0]}

    def _logits(self, outputs: Tensor) -> Tensor:
        """Turn a classifier's (draws, rows, ...) outputs into logits with the classes last."""
        check_outputs(outputs)
        likelihood, shape = self.model.likelihood, (*outputs.shape[:2], *self.target_shape)
        if math.prod(likelihood.target_shape(outputs[0])) != math.prod(self.target_shape):
            shape = (*outputs.shape[:2], *likelihood.target_shape(outputs[0]))  # other lengths
        return likelihood.logits(outputs).reshape(*shape, -1)

    def _mixture(self, outputs: Tensor, values: Values) -> Regression:
        check_outputs(outputs)
        return from_draws(self.model.likelihood, outputs, values, self.target_shape)

    def _average(self, outputs: Tensor, values: Values) -> Prediction:
        if self.task == "regression":
            return self._mixture(outputs, values)
        logits, ignore_index = self._logits(outputs), self.model.likelihood.ignore_index
        return ClassificationPrediction.from_logits(logits, self._class_dim, ignore_index)

    @property
    def _class_dim(self) -> int:
        likelihood = self.model.likelihood
        several = isinstance(likelihood, Categorical) and self.target_shape
        return (likelihood.class_dim or -1) if several else -1  # type: ignore[attr-defined]

    def _read(self, x: Any) -> Iterator[Inputs]:
        """Yield checked inputs: all at once, or a batch at a time from a dataset."""
        if self.preprocessing is not None:
            batches: Any = [self.model.inputs(self.preprocessing.inputs(x))]
        elif isinstance(x, Rows | Dataset | DataLoader):
            rows = self.model.rows(x)
            size = rows.pass_size()
            batches = (inputs for inputs, _ in rows.batches(size))
        else:
            batches = [self.model.inputs(x)]
        seen = 0
        for inputs in batches:
            if not num_rows(inputs):
                raise DataError("x has no rows.")
            check_finite(named_parts(map_inputs(Tensor.detach, inputs)), seen)
            check_indices(self.model.network, inputs, seen)
            seen += num_rows(inputs)
            yield inputs


def digest_of(rows: Rows) -> int:
    """Hash labelled rows as a record does."""
    return sum(map(digest, rows.batches(rows.pass_size()))) % 2**64


def check_outputs(outputs: Tensor) -> None:
    """Raise rather than let NaN pass as a prediction. Rows are the second axis."""
    if outputs.sum().isnan() or outputs.sum() == math.inf:
        bad = (outputs.isnan() | outputs.isposinf()).nonzero()
        if len(bad):
            raise DivergenceError(
                "The network's output is not finite for some of these inputs. Check that they "
                "are on the scale of the training data."
            )


def raw_pair(data: Any) -> tuple[Any, Any]:
    """Unpack data that go with a `Preprocessing`."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(
            "With preprocessing, data must be a pair: the input columns and the target."
        )
    return data[0], data[1]


def preprocess(data: Any, preprocessing: Preprocessing | None) -> Any:
    """Turn raw columns into the inputs and standardised targets that the network sees."""
    if preprocessing is None:
        return data
    x, y = raw_pair(data)
    targets = preprocessing.observed(y)
    if targets.is_floating_point():
        targets = (targets - preprocessing.target_shift) / preprocessing.target_scale
    return preprocessing.inputs(x), targets
