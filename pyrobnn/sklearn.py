"""Bayesian networks as scikit-learn estimators, for tables with text, dates and gaps."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import nn

from pyrobnn import seeds
from pyrobnn.data.inputs.labels import paired
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import DataError, IncompatibleError, SettingError, warn
from pyrobnn.inference import fit
from pyrobnn.inference.auto.table_model import num_outputs, table_model
from pyrobnn.inference.ensemble.table import TableEnsemble
from pyrobnn.inference.method import Method
from pyrobnn.models import (
    BNN,
    Categorical,
    Gaussian,
    Isotropic,
    Likelihood,
)
from pyrobnn.models.nets import MLP
from pyrobnn.models.plan import Priors

__all__ = ["BNNClassifier", "BNNRegressor"]

Array = NDArray[Any]


class _Estimator(BaseEstimator):
    """The parameters, and the way from a table to a posterior, that both estimators share."""

    _task: ClassVar[str]

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        activation: str | None = None,
        net: Callable[[int, int], nn.Module] | None = None,
        prior: Priors | None = None,
        likelihood: Likelihood | None = None,
        method: Method | None = None,
        time_budget: float | None = None,
        time: str | bool | None = None,
        group: str | bool | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: str | None = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.net = net
        self.prior = prior
        self.likelihood = likelihood
        self.method = method
        self.time_budget = time_budget
        self.time = time
        self.group = group
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _training_rows(self, X: Any, y: Any) -> tuple[pd.DataFrame, pd.Series]:
        """Check a table and its target, and forget any earlier fit."""
        self.__dict__.pop("posterior_", None)
        if y is None:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = self._table(X, reset=True)
        name = getattr(y, "name", None)
        y = column_or_1d(_unmasked(paired(X, y)[1]), warn=True)
        check_consistent_length(table, y)
        if len(table) < 2:
            raise DataError(f"There is nothing to learn from {len(table)} sample.")
        return table, pd.Series(y, table.index, name=name).infer_objects()

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            # NumPy would turn the numbers in a list into text if it held any text.
            plain = np.array(X, dtype=object) if isinstance(X, list | tuple) else _unmasked(X)
            array = check_array(plain, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(array).infer_objects()
        # scikit-learn has compared the names, where both tables have them. The order decides.
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(table.shape[1])])
        return table.set_axis(names, axis=1)

    def _learn(self, table: pd.DataFrame, y: pd.Series) -> Preprocessing:
        return Preprocessing.learn(table, y, self._task, time=self.time, group=self.group)

    def _fit(self, table: pd.DataFrame, y: pd.Series, preprocessing: Preprocessing) -> None:
        for column in preprocessing.columns:
            if column.kind == "ignored" and table[column.name].nunique() > 1:
                warn(f"Column {column.name!r} is {column.describe()}.")
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        self.posterior_ = fit(
            self._model(table, preprocessing, int(seed)),
            (table, y),
            self.method,
            seed=int(seed),
            device=self.device,
            progress=False,
            on_interrupt="raise",  # or Ctrl-C would only move a search on to its next fold
            preprocessing=preprocessing,
            time_budget=self.time_budget,
        )

    def _model(self, table: pd.DataFrame, preprocessing: Preprocessing, seed: int) -> BNN:
        likelihood = self._likelihood()
        width = num_outputs(likelihood, preprocessing)
        parts = self.hidden, self.activation, self.net, self.prior
        is_open = self.method is None or isinstance(self.method, TableEnsemble)
        if is_open and all(part is None for part in parts):
            return table_model(table, preprocessing, likelihood=self.likelihood, seed=seed)
        with seeds.seeded(seed, "net"):
            net = self._network(preprocessing.num_features, width)
        single = (table.dtypes == np.float32).all()
        return BNN(
            net.to(torch.float32 if single else torch.float64),
            Isotropic() if self.prior is None else self.prior,
            likelihood=likelihood,
        )

    def _likelihood(self) -> Likelihood:
        default = Gaussian() if self._task == "regression" else Categorical()
        likelihood = default if self.likelihood is None else self.likelihood
        if not isinstance(likelihood, Likelihood) or likelihood.task != self._task:
            raise IncompatibleError(
                f"{type(self).__name__} needs a likelihood for {self._task}, such as "
                f"{type(default).__name__}(), not {likelihood!r}."
            )
        return likelihood

    def _network(self, inputs: int, outputs: int) -> nn.Module:
        if self.net is None:
            hidden = (50,) if self.hidden is None else self.hidden
            activation = "relu" if self.activation is None else self.activation
            return MLP(inputs, outputs, hidden=hidden, activation=activation)
        buildable = callable(self.net) and not isinstance(self.net, nn.Module)
        if not buildable or not isinstance(net := self.net(inputs, outputs), nn.Module):
            raise SettingError(
                "net must be a function (in_features, out_features) -> nn.Module, since the "
                "sizes depend on the columns and classes of each training set."
            )
        return net

    def _predict(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.posterior_.predict(self._table(X, reset=False))


class BNNRegressor(RegressorMixin, _Estimator):
    """A Bayesian network for one numeric target.

    Numbers and dates are standardised, and text and pandas categories get an indicator each. A
    gap, a new category or a later date widens the prediction. All of it is learned in `fit`, so
    no fold leaks.

    With no settings, the model is `table_model`'s. Any of `hidden`, `activation`, `net`, `prior`
    and `method` gives a plain `MLP` instead.

    Args:
        hidden: The widths of its hidden layers. Left out, one of 50 units.
        activation: "relu" (if left out), "tanh", "gelu" or "silu".
        net: A function (in_features, out_features) -> nn.Module, in place of those two.
        prior: As for `BNN`. Left out, it is `Isotropic()`.
        likelihood: Left out, it is `MixtureDensity()`, or `Gaussian()` for the plain network.
        method: Such as `Laplace()`. Left out, `fit` picks one.
        time_budget: The seconds that this choice may plan for.
        time: The column that orders the rows. Left out, it is looked for; `False` is none.
        group: Likewise, the column that names groups of rows, such as subjects.
        random_state: The seed. `None` draws one from NumPy's global stream.
        device: Where to compute. Results are NumPy arrays on any device.

    Attributes:
        posterior_: The `Posterior`, which takes raw tables, for `diagnostics` and `save`.
    """

    _task = "regression"

    def fit(self, X: Any, y: Any) -> Self:
        """Infer the posterior from a DataFrame or an array, (rows, columns), and y, (rows,)."""
        table, target = self._training_rows(X, y)
        self._fit(table, target, self._learn(table, target))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the predictive mean, and on request the s.d. of a new target, noise included."""
        prediction = self._predict(X)
        mean = prediction.mean.numpy(force=True)
        return (mean, prediction.std.numpy(force=True)) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Return the ends of the central interval that holds a new target with `level`."""
        low, high = self._predict(X).interval(level)
        return low.numpy(force=True), high.numpy(force=True)


class BNNClassifier(ClassifierMixin, _Estimator):
    """A Bayesian network for one label a row, with the parameters of `BNNRegressor`.

    The likelihood, left out, is `Categorical()`.

    Attributes:
        classes_: The labels, sorted, in the order of the columns of `predict_proba`.
        posterior_: The `Posterior`, which takes raw tables, for `diagnostics` and `save`.
    """

    _task = "classification"

    def fit(self, X: Any, y: Any) -> Self:
        """Infer the posterior from a DataFrame or an array, (rows, columns), and y, (rows,)."""
        table, target = self._training_rows(X, y)
        labels = column_or_1d(paired(X, y)[1])
        if not target.isna().any():  # `Preprocessing` names the row of a gap
            check_classification_targets(labels)
            if target.nunique() < 2:
                raise DataError("y holds one class only, so there is nothing to learn.")
        preprocessing = self._learn(table, target)
        classes = np.unique(labels)
        if len(classes) != len(preprocessing.classes or ()):
            raise DataError(
                f"Some labels differ only in spacing or Unicode form: {classes.tolist()}. Merge "
                f"or rename them."
            )
        self._fit(table, target, preprocessing)
        self.classes_, self._columns = classes, preprocessing.observed(classes).numpy()
        return self

    def predict(self, X: Any) -> Array:
        """Return the most probable label of each row."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities averaged over the posterior, (rows, classes)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """Return their logarithms, which stay finite where the probabilities round to zero."""
        log_probs = self._predict(X).log_probs.double().log_softmax(-1)
        return log_probs.numpy(force=True)[:, self._columns]


def _unmasked(values: Any) -> Any:
    """Turn a masked array's masked cells into gaps, which scikit-learn's checks would not."""
    if not np.ma.is_masked(values):
        return values
    return values.astype(float if values.dtype.kind in "fiub" else object).filled(np.nan)
