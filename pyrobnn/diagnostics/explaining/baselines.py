"""Models that a table's posterior should beat, fitted by scikit-learn to the same features."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyrobnn.data.tables.names import find_column
from pyrobnn.data.tables.partition import distinct_rows, latest, times_of
from pyrobnn.data.tables.preprocessing import Preprocessing, raw_pair
from pyrobnn.data.tables.surrogate import some_rows
from pyrobnn.diagnostics.scores.evaluation import Scores, score
from pyrobnn.posterior.predictions.classification import ClassificationPrediction
from pyrobnn.posterior.predictions.regression import RegressionPrediction
from pyrobnn.posterior.tables.predicting import in_units

CONSTANT, LINEAR, TREES = "constant", "linear model", "boosted trees"
MOST_ROWS = 200_000
FEWEST_ROWS = 20
_LEAST_CHANCE = 1e-6


@dataclass(frozen=True)
class Baseline:
    """A simple model's scores on the test rows, and the seconds that it took."""

    name: str
    scores: Scores
    seconds: float


def baselines(table: Preprocessing, train: Any, x: Any, y: Any, seed: int = 0) -> list[Baseline]:
    """Fit a constant, a linear model and boosted trees to `train`; score them on `x` and `y`.

    A fifth of the training rows, the latest if the table has a time, choose the penalty or the
    number of trees, and measure the noise. Each is then fitted again on all rows. A regression
    predicts a normal on the scale that the posterior uses, which may be logarithmic.
    """
    frame, labels = raw_pair(train)
    frame = table.frame(frame)
    kept = distinct_rows(frame, table.observed(labels).numpy())
    kept = kept[some_rows(len(kept), MOST_ROWS)]
    if len(kept) < FEWEST_ROWS:
        return []
    features, targets = table.features(frame.iloc[kept])[0], table.targets(labels).numpy()[kept]
    held = np.random.default_rng(seed).permutation(len(kept)) < len(kept) // 5
    if table.time is not None:
        times = times_of(frame[find_column(table.time, frame.columns)])[kept]
        held = late if (late := latest(times, len(kept) // 5)).any() else held
    new, found = table.features(x)[0], []
    for name in (CONSTANT, LINEAR, TREES):
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of convergence, at penalties that lose anyway
            prediction = _Fit(name, table, seed).predict(features, targets, held, new)
        scores = score(prediction, torch.as_tensor(y).cpu(), with_doubt=False)
        found.append(Baseline(name, scores, time.perf_counter() - started))
    return found


@dataclass(frozen=True)
class _Fit:
    name: str
    table: Preprocessing
    seed: int

    def predict(self, x: np.ndarray, y: np.ndarray, held: np.ndarray, new: np.ndarray) -> Any:
        x, new = np.nan_to_num(x), np.nan_to_num(new)  # a column with gaps has a flag for them
        trials = self._trials(x[~held], y[~held], x[held])
        loss, setting = min((self._loss(output, y[held]), setting) for setting, output in trials)
        output = torch.from_numpy(self._output(self._fitted(setting, x, y), new))
        if self.table.classes:
            return ClassificationPrediction.from_logits(output[None].log(), -1, None)
        noise = output.new_tensor(max(loss, 1e-12) ** 0.5).expand(1, len(output))
        return in_units(RegressionPrediction(output[None], noise, output.new_ones(1)), self.table)

    def _trials(self, x: np.ndarray, y: np.ndarray, held: np.ndarray) -> Any:
        """Yield each setting with its output on the held-out rows."""
        if self.name != TREES or len(np.unique(y)) < 2:
            for penalty in (0.1, 1, 10, 100) if self.name == LINEAR else (1,):
                yield penalty, self._output(self._fitted(penalty, x, y), held)
            return
        classes = self.table.classes or ()
        model = self._fitted(max(30, 400 // max(len(classes) - 1, 1)), x, y)
        stages = model.staged_predict_proba(held) if classes else model.staged_predict(held)
        for count, output in enumerate(stages, 1):
            yield count, self._all_classes(model, output) if classes else output

    def _fitted(self, setting: Any, x: np.ndarray, y: np.ndarray) -> Any:
        from sklearn import dummy, ensemble, linear_model

        classifies = self.table.classes is not None
        if self.name == CONSTANT or len(np.unique(y)) < 2:
            return (dummy.DummyClassifier() if classifies else dummy.DummyRegressor()).fit(x, y)
        if self.name == LINEAR and classifies:
            return linear_model.LogisticRegression(C=1 / setting, max_iter=200).fit(x, y)
        if self.name == LINEAR:
            return linear_model.Ridge(setting).fit(x, y)
        kind = ensemble.HistGradientBoostingRegressor
        kind = ensemble.HistGradientBoostingClassifier if classifies else kind
        sizes = {"min_samples_leaf": int(np.clip(len(y) // 50, 3, 20)), "max_iter": setting}
        sizes["max_leaf_nodes"] = 8 if len(y) < 5000 else 31
        return kind(early_stopping=False, random_state=self.seed % 2**32, **sizes).fit(x, y)

    def _output(self, model: Any, x: np.ndarray) -> np.ndarray:
        if self.table.classes:
            return self._all_classes(model, model.predict_proba(x))
        return model.predict(x)

    def _all_classes(self, model: Any, probs: np.ndarray) -> np.ndarray:
        whole = np.full((len(probs), len(self.table.classes or ())), _LEAST_CHANCE)
        whole[:, model.classes_] += probs
        return whole

    def _loss(self, output: np.ndarray, y: np.ndarray) -> float:
        if self.table.classes:
            return float(-np.log(output[np.arange(len(y)), y]).mean())
        return float(np.square(output - y).mean())
